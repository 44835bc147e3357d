"""E2B's template builds, by its real clients."""

import pytest
from e2b import BuildException, Sandbox, Template, wait_for_file

from tests.e2e.harness.e2b import E2b

pytestmark = [pytest.mark.gvisor, pytest.mark.shares_berth]


def test_a_template_is_built_and_its_sandboxes_begin_with_its_files_and_its_program(e2b, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.txt").write_text("hello\n")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_workdir("/srv/app")
        .copy("site/*", "public")
        .set_envs({"MODE": "built"})
        .run_cmd("rm /usr/bin/yes; echo $MODE >/opt-mode", user="root")
        .set_start_cmd("id -un >started; exec sleep 1000", wait_for_file("started"))
    )
    said = []
    Template.build(template, "site", on_build_logs=lambda entry: said.append(entry.message))
    assert "Step 2/4: COPY site/* public" in "\n".join(said)

    sandbox = Sandbox.create("site")
    script = "pwd; cat public/index.txt /opt-mode started; echo $MODE; pgrep -c sleep; ! test -e /usr/bin/yes"
    assert sandbox.commands.run(script).stdout.split() == ["/srv/app", "hello", "built", "user", "built", "1"]
    assert [each["templateID"] for each in e2b.api("GET", "/templates").json] == ["site"]
    assert e2b.api("DELETE", "/templates/site").status == 204
    assert not Template.exists("site")
    assert sandbox.files.read("/opt-mode") == "built\n"


@pytest.mark.slow
def test_tags_name_builds_and_a_failed_build_leaves_the_template_as_it_was(e2b, berth):
    def noting(text):
        return Template().from_base_image().run_cmd(f"echo {text} >note")

    Template.build(noting("one"), "app:v1.0")
    Template.assign_tags("app:v1.0", ["default", "stable"])
    Template.build(Template().from_template("app").run_cmd("echo two >>note"), "app")
    with pytest.raises(BuildException, match="exited with 7"):
        Template.build(Template().from_base_image().run_cmd("exit 7"), "app")
    with pytest.raises(BuildException, match="no such luck"):
        Template.build(noting("three").set_start_cmd("echo no such luck; exit 1", "false"), "app")

    assert Sandbox.create("app:stable").files.read("note") == "one\n"
    assert Sandbox.create("app").files.read("note") == "one\ntwo\n"
    Template.remove_tags("app", "stable")
    assert {each.tag for each in Template.get_tags("app")} == {"v1.0", "default"}
    assert E2b(berth, "other").api("GET", "/templates/aliases/app").status == 404
    assert e2b.api("PUT", "/template-files/app/y/z", b"").status == 401


@pytest.mark.slow
def test_the_javascript_client_builds_a_template(e2b, tmp_path):
    (tmp_path / "note").write_text("from js")
    (script := tmp_path / "build.js").write_text(f"""
        const {{ Template, Sandbox }} = require("e2b");
        (async () => {{
            const template = Template({{ fileContextPath: "{tmp_path}" }}).fromBaseImage().copy("note", "note");
            await Template.build(template.runCmd("pip --version"), "js");
            console.log((await (await Sandbox.create("js")).commands.run("cat note")).stdout);
        }})();
    """)
    assert e2b.node(script) == "from js\n"


@pytest.mark.slow
def test_builds_of_one_name_side_by_side_each_get_their_files(e2b, berth, tmp_path):
    (tmp_path / "note").write_text("mine")
    other = e2b.api("POST", "/v3/templates", b'{"name": "app:other"}').json["buildID"]
    Template.build(Template(file_context_path=tmp_path).from_base_image().copy("note", "note"), "app")
    assert Sandbox.create("app").files.read("note") == "mine"
    assert e2b.api("GET", f"/templates/app/builds/{other}/status").json["status"] == "waiting"
    assert berth.api("DELETE", f"/v1/images/app/builds/{other}").status == 200
