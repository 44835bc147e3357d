"""The dashboard in real Chromium, over one real cluster. A test undoes what it changes, or changes only its own."""

import re
from functools import cache

import pytest
from playwright.sync_api import expect

from berth.client.location import local_token
from tests.e2e.dashboard import scene
from tests.e2e.dashboard.browser import CHROMIUM, Tab, chromium
from tests.e2e.harness import manifests
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.cpus import needs_two_cpus
from tests.e2e.harness.waiting import eventually

pytestmark = [needs_two_cpus, pytest.mark.skipif(not CHROMIUM, reason="there is no `chromium` on PATH")]

MARKUP = "<img src=x onerror=alert(1)></div><script>alert(2)</script>"
PLACES = ("actors", "", "workers", "services", "jobs", "streams", "nodes", "queues", "events", "nodes/oak")
PLACES += (
    "services/default/billing",
    "streams/default/clicks",
    "queues/research",
    "actortemplates",
    "cronjobs",
    "volumes",
)

# The lowest contrast of any text against what is behind it, as WCAG works it out.
LOWEST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((v) => v / 255).map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (each) => (each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : []);
  const written = [...document.querySelectorAll("body *")]
    .filter((each) => each.checkVisibility() && [...each.childNodes].some((node) => node.data?.trim()));
  return written.map((each) => {
    const [back, fore] = [luminance(behind(each)), luminance([getComputedStyle(each).color])];
    return [Math.max(back / fore, fore / back), each.outerHTML];
  }).sort(([one], [other]) => one - other)[0];
}"""


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """A cluster, and a function that gives the one tab. A new tab for each test would cost more than the test."""
    with Cluster(tmp_path_factory.mktemp("dashboard")) as cluster, chromium() as browser:
        yield cluster, cache(lambda: Tab(browser.new_context(), cluster.api_url))


@pytest.fixture
def cluster(stage):
    """It is built within the first test, and so in the environment that tests get."""
    cluster, _ = stage
    if not cluster.machines:
        scene.build(cluster)
    return cluster


@pytest.fixture
def tab(stage, cluster):
    """An admin's, at the overview."""
    tab = stage[1]()
    tab.page.set_viewport_size({"width": 1280, "height": 720})
    tab.page.emulate_media(color_scheme="light")
    tab.go("").sign_in(local_token(cluster.machines[0].folder).strip())
    expect(tab.title).to_have_text("Overview")
    tab.faults, tab.expects_refusals = [], False
    yield tab
    assert tab.faults == []


def test_berth_ui_signs_in_once_and_leaves_no_secret_in_the_address(cluster, tab, tmp_path):
    made = cluster.client.create_token("viewer", name="vera")
    cluster.cli("ui", "service", "billing", env={"BERTH_TOKEN": made["token"], "BROWSER": "true", "TMPDIR": tmp_path})
    (launcher,) = tmp_path.glob("*.html")
    link = re.search(r'url=(.*)"', launcher.read_text())[1]
    assert made["token"].partition(".")[0] not in link

    tab.sign_out().page.goto("about:blank")
    tab.page.goto(launcher.as_uri(), wait_until="commit")
    expect(tab.title).to_have_text("billing")
    tab.faults.remove(launcher.as_uri())
    assert tab.page.url == f"{cluster.api_url}/ui/#/services/default/billing"
    tab.page.reload()
    expect(tab.card("Status")).to_contain_text("Failed")
    expect(tab.page.get_by_role("banner")).to_contain_text("vera")
    assert tab.page.context.cookies() == []
    assert "berth_" not in tab.page.evaluate("JSON.stringify(localStorage)")

    tab.expects_refusals = True
    cluster.client.revoke_token(made["id"])
    expect(tab.page.get_by_role("alert")).to_contain_text("revoked")
    expect(tab.main).not_to_contain_text("billing")
    assert tab.page.evaluate("sessionStorage.length") == 0
    tab.page.goto(link)
    expect(tab.page.get_by_role("alert")).to_contain_text("This link has been used")


def test_the_overview_says_what_fails_and_what_waits_and_why(tab):
    failing, waiting = (tab.card(name).get_by_role("listitem") for name in ("Failing", "Waiting"))
    dropping = re.compile('clicks.*Dropping.*Stage "count" is dropping events')
    expect(failing).to_contain_text([re.compile("billing.*cannot reach the database", re.S), dropping, "migrate"])
    expect(waiting).to_have_text([re.compile('sweep-1, sweep-2, sweep-3 and 2 more.*WaitingForQuota.*"research"')])

    tab.link("2 more").click()
    expect(tab.main.locator("a.item")).to_have_text([f"sweep-{number}" for number in range(1, 6)])


def test_nodes_queues_and_streams_show_their_structure(tab):
    tab.go("nodes")
    expect(tab.card("zone east").get_by_role("region")).to_contain_text(["ash", "elm"])
    oak = tab.card("zone west").get_by_role("region", name="rack r3").get_by_role("article", name="oak")
    expect(oak.get_by_role("img", name="CPU 0, pool common (shared)")).to_be_visible()
    oak.get_by_role("link", name="CPU 1, pool fast (exclusive), held by Job poller").click()
    expect(tab.card("Attempts")).to_contain_text("On exclusive CPUs 1.")

    tab.go("queues")
    rows = ["Queue", "company", re.compile("production.*1 of 2"), re.compile(r"research.*1\.5 of 1, 0\.5 borrowed")]
    expect(tab.page.get_by_role("row")).to_contain_text(rows)

    tab.go("streams")
    stages = [re.compile(r"parse.*\d/s.*No drops"), re.compile(r"count.*\d/s.*Dropping [\d,.]+/s")]
    expect(tab.card("clicks").get_by_role("listitem")).to_contain_text(stages)


def test_a_workload_shows_its_attempts_and_its_log(tab):
    tab.go("services/default/billing")
    expect(tab.card("Attempts").get_by_role("img")).to_have_accessible_name("StartFailed, StartFailed, StartFailed")
    expect(tab.card("Logs")).to_contain_text("cannot reach the database at db:5432")

    tab.go("streams/default/clicks")
    lines = tab.page.get_by_label("Log lines").locator("div")
    expect(lines).to_have_count(2)
    tab.page.get_by_label("Whose log").select_option("count/0")
    expect(lines).to_have_text(["reading as count"])


@pytest.mark.slow
def test_actors_are_seen_to_move_across_workers(cluster, tab):
    tab.go("workers")
    pool = tab.card("Pool agents")
    expect(pool.get_by_role("img")).to_have_count(4)
    for name in scene.ACTORS[:5]:
        scene.visit(cluster, name)

    expect(pool).to_contain_text("4 of 4 workers busy")
    expect(pool.get_by_role("link", name="eli")).to_be_visible()
    expect(pool.get_by_role("img", name=re.compile(", default.eli$"))).to_be_visible()


def test_an_actor_is_found_woken_suspended_and_deleted_by_keyboard_alone(cluster, tab):
    cluster.actor("zed", "agents")
    tab.press("g", "a")
    expect(tab.row("ada")).to_be_visible()
    tab.press("/", "Z")
    expect(tab.main.locator("a.item")).to_have_text(["zed"])
    expect(tab.page.get_by_role("searchbox")).to_be_focused()
    tab.press("ArrowDown", "Enter")
    expect(tab.card("Status")).to_contain_text("Suspended")

    tab.press("Tab", "Tab", "Tab")
    expect(tab.button("Resume zed")).to_be_focused()
    assert tab.button("Resume zed").evaluate("button => getComputedStyle(button).outlineStyle") == "solid"
    tab.press("Enter")
    expect(tab.button("Suspend zed")).to_be_focused()
    expect(tab.button("Suspend zed")).to_be_enabled()
    assert cluster.status("actor", "zed")["state"] == "Running"
    tab.press("Enter")
    cluster.wait("actor", "zed", "Suspended")

    tab.press("Tab", "Enter")
    expect(tab.button("Cancel")).to_be_focused()
    tab.press("Enter")
    expect(tab.button("Delete zed")).to_be_focused()
    assert "zed" in cluster.names("actor")
    tab.expects_refusals = True
    tab.press("Enter", "Tab", "Enter")
    expect(tab.title).to_have_text("Actors")
    cluster.wait("actor", "zed", "deleted")


@pytest.mark.slow
def test_a_service_is_scaled_and_a_refusal_is_shown(cluster, tab):
    tab.go("services")
    tab.button("Scale cart").click()
    tab.page.get_by_label("Replicas").fill("2")
    tab.confirm("Scale")
    expect(tab.row("shop/cart")).to_contain_text("2/2")

    tab.expects_refusals = True
    cluster.apply(scene.service("brief", scene.SLEEP, 0))
    tab.go("services").button("Scale brief").click()
    cluster.delete("service", "brief")
    tab.confirm("Scale")
    expect(tab.page.get_by_role("alert")).to_contain_text('Service "brief" does not exist.')


def test_a_volume_is_listed_with_its_copy_and_reached_from_its_service(cluster, tab):
    cluster.apply(scene.service("ledger", scene.SLEEP, volumes=[{"path": "data", "size": "16Mi"}]))
    cluster.wait("service", "ledger", "Running")

    tab.go("services/default/ledger")
    expect(tab.card("Volumes")).to_contain_text(re.compile("ledger-0-data.*16 MiB.*behind"))
    tab.link("ledger-0-data").click()
    expect(tab.card("Status")).to_contain_text("It is used by service/ledger.")

    cluster.delete("service", "ledger")
    tab.go("volumes")
    expect(tab.main.get_by_role("row").last).to_contain_text(re.compile("ledger-0-data.*16Mi.*current"))
    cluster.delete("volume", "ledger-0-data")


@pytest.mark.slow
def test_a_route_is_listed_beside_services_and_says_what_it_lacks(cluster, tab):
    cluster.apply(manifests.document("Route", "shop", {"host": "shop.example.com", "paths": [{"to": "absent"}]}))

    tab.go("routes")
    expect(tab.main).to_contain_text(re.compile("shop.example.com.*absent.*cluster"))
    tab.go("routes/default/shop")
    expect(tab.main).to_contain_text('leads to "absent"')

    cluster.delete("route", "shop")


def test_a_token_is_shown_only_what_it_may_see_and_do(cluster, tab):
    viewer = tab.go("services").sign_in(cluster.token("viewer"))
    expect(viewer.row("shop/cart")).to_be_visible()
    expect(viewer.main.get_by_role("button")).to_have_count(0)

    # Scaling applies the spec again, and this token may not run plain processes.
    editor = tab.go("services").sign_in(cluster.token("editor", "shop"))
    expect(editor.main.locator("a.item")).to_have_text(["shop/cart"])
    expect(editor.main.get_by_role("button")).to_have_text(["Delete"])
    expect(editor.go("").card("Failing")).to_contain_text("Nothing is failing")
    expect(editor.go("workers").card("Pool agents")).to_contain_text("of 4 workers busy")
    expect(editor.main.get_by_role("link")).to_have_count(0)
    expect(editor.go("nodes/oak").card("Cores")).to_contain_text("CPU 1 (held)")
    expect(editor.main.get_by_role("button")).to_have_count(0)
    assert "poller" not in editor.page.content()
    editor.expects_refusals = True
    expect(editor.go("services/default/web").main).to_contain_text('This token is for the namespace "shop" only.')


def test_markup_and_escapes_stay_text(cluster, tab):
    script = r'printf "%s \033[31mred\033[0m \033[2J \342\200\256txet\n" "$SAID"; exit 1'
    job, label = manifests.job("rude", script, env={"SAID": MARKUP}), "<script>alert(3)</script>"
    cluster.apply(job | {"metadata": {"name": "rude", "labels": {"note": label}}})
    said = rf"{MARKUP} red \x1b[2J \u202etxet"

    expect(tab.card("Failing")).to_contain_text(MARKUP)
    tab.card("Failing").get_by_role("link", name="rude").click()
    expect(tab.page.get_by_label("Log lines")).to_have_text(said)
    for card in ("Status", "Attempts", "Events"):
        expect(tab.card(card)).to_contain_text(MARKUP)
    expect(tab.card("Status")).to_contain_text(f"note={label}")
    expect(tab.main.locator("pre")).to_contain_text(MARKUP)
    expect(tab.main.locator("img, script")).to_have_count(0)
    assert not re.search("[\x1b\u202e]", tab.page.content())

    tab.go(f"jobs?q={MARKUP}")
    expect(tab.main).to_contain_text("Nothing matches")
    assert tab.faults == []
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = '<b>'")
    eventually(lambda: tab.title.is_visible() and tab.faults)
    tab.faults.clear()
    cluster.delete("job", "rude")


@pytest.mark.slow
def test_a_refresh_leaves_focus_selection_and_scroll_alone(cluster, tab):
    tab.page.set_viewport_size({"width": 1280, "height": 300})
    tab.go("jobs").link("sweep-5").focus()
    tab.row("sweep-5").get_by_text("WaitingForQuota").select_text()
    tab.link("sweep-5").focus()
    top = tab.link("sweep-5").bounding_box()["y"]
    assert tab.page.evaluate("scrollY") > 0

    cluster.apply(manifests.job("aaa", "true", spec={"suspend": True}))
    expect(tab.link("aaa")).to_be_attached()

    expect(tab.link("sweep-5")).to_be_focused()
    assert tab.page.evaluate("getSelection().toString()") == "WaitingForQuota"
    assert tab.link("sweep-5").bounding_box()["y"] == pytest.approx(top, abs=1)
    cluster.delete("job", "aaa")


@pytest.mark.slow
def test_a_silent_server_is_told_of_with_the_age_of_the_data(cluster, tab):
    expect(tab.card("Failing")).to_be_visible()
    tab.expects_refusals = True
    with cluster.machines[0].paused():
        expect(tab.main).to_contain_text(re.compile(r"Not live.*What you see is \d+s old"))
    expect(tab.main.get_by_text("Live", exact=True)).to_be_visible()
    expect(tab.page.get_by_role("alert")).to_have_count(0)


def test_the_theme_follows_the_system_until_one_is_chosen(tab):
    body = tab.page.locator("body")
    light, dark = "rgb(245, 246, 248)", "rgb(15, 18, 23)"
    expect(body).to_have_css("background-color", light)
    tab.page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    tab.page.get_by_label("Theme").select_option("light")
    tab.page.reload()
    expect(tab.page.get_by_label("Theme")).to_have_value("light")
    expect(body).to_have_css("background-color", light)
    tab.page.get_by_label("Theme").select_option("system")


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 1280), ("light", 375)])
def test_every_view_is_legible_and_fits_the_window(tab, scheme, width):
    tab.page.emulate_media(color_scheme=scheme)
    tab.page.set_viewport_size({"width": width, "height": 800})
    for place in PLACES:
        shown = tab.main.locator(".content").element_handle()
        tab.go(place)
        shown.wait_for_element_state("hidden")
        expect(tab.main.locator(".content .card").first).to_be_visible()
        contrast, element = tab.page.evaluate(LOWEST_CONTRAST)
        assert contrast >= 4.5, (place, element)
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= width, place


@pytest.mark.slow
def test_a_page_and_its_log_outlast_a_restart_of_the_server(cluster, tab, tmp_path):
    script = f"echo before; {manifests.until_exists(tmp_path / 'go')}; echo after; {scene.SLEEP}"
    cluster.apply(manifests.job("talker", script))
    lines = tab.go("jobs/default/talker").page.get_by_label("Log lines").locator("div")
    expect(lines).to_have_text(["before"])

    tab.expects_refusals = True
    cluster.machines[0].kill()
    expect(tab.page.get_by_role("alert")).to_have_text("The server is out of reach.")
    expect(tab.card("Logs")).to_contain_text("This log may be behind.")
    (tmp_path / "go").touch()
    cluster.machines[0].start()

    expect(lines).to_contain_text(["before", "after"])
    expect(lines.filter(has_text="before")).to_have_count(1)
    expect(tab.page.get_by_role("alert")).to_have_count(0)
    cluster.delete("job", "talker")
    expect(tab.main).to_contain_text('Job "talker" does not exist.')


@pytest.mark.slow
def test_a_long_log_is_bounded_and_stays_where_it_was_scrolled_to(cluster, tab, tmp_path):
    first, second = (manifests.until_exists(tmp_path / name) for name in ("first", "second"))
    cluster.apply(manifests.job("chatty", f"echo 0; {first}; seq 5000; {second}; echo more; {scene.SLEEP}"))
    log = tab.go("jobs/default/chatty").page.get_by_label("Log lines")
    expect(log).to_have_text("0")
    log.scroll_into_view_if_needed()
    (tmp_path / "first").touch()
    expect(log.get_by_text("5000", exact=True)).to_be_attached()
    expect(log.locator("div")).to_have_count(1000)
    assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 4

    log.get_by_text("4500", exact=True).scroll_into_view_if_needed()
    (tmp_path / "second").touch()
    expect(log.get_by_text("more")).to_be_attached()
    expect(log.get_by_text("4500", exact=True)).to_be_in_viewport()
    tab.go("")
    cluster.delete("job", "chatty")


@pytest.mark.slow
def test_a_node_is_drained_a_job_suspended_and_a_stage_scaled(cluster, tab):
    tab.go("jobs").button("Suspend sweep-1").click()
    tab.confirm("Suspend")
    expect(tab.row("sweep-1")).to_contain_text("Suspended")
    tab.button("Resume sweep-1").click()
    expect(tab.row("sweep-1")).to_contain_text("Pending")

    for workers in ("2", "1"):
        tab.go("streams").button("Scale clicks").click()
        tab.page.get_by_label("Stage").select_option("count")
        tab.page.get_by_role("spinbutton").fill(workers)
        tab.confirm("Scale")
        expect(tab.card("clicks").get_by_role("listitem").last).to_contain_text(f"{workers}/{workers} workers")

    spare = cluster.agent("yew", "--label", "spare=yes")
    cluster.apply(scene.service("lodger", scene.SLEEP, spec={"nodeSelector": {"spare": "yes"}}))
    expect(tab.go("nodes").card("zone not set")).to_contain_text("yew")
    expect(tab.go("nodes/yew").card("Tasks")).to_contain_text("lodger")
    tab.expects_refusals = True
    tab.button("Cordon yew").click()
    expect(tab.card("Status")).to_contain_text("Cordoned")
    tab.button("Uncordon yew").click()
    tab.button("Cordon yew").wait_for()
    tab.button("Drain yew").click()
    tab.confirm("Drain")
    expect(tab.card("Tasks")).to_contain_text("Nothing runs here")
    cluster.delete("service", "lodger")
    tab.button("Delete yew").click()
    tab.confirm("Delete")
    expect(tab.title).to_have_text("Nodes")
    spare.retired = True
    eventually(lambda: not spare.running)


@pytest.mark.slow
def test_many_actors_are_paged_and_kept_to_a_namespace(cluster, tab):
    template = manifests.template("process", "many") | {"metadata": {"name": "many", "namespace": "crowd"}}
    cluster.apply(template, *(manifests.actor(f"m{number:03}", "many", namespace="crowd") for number in range(120)))
    names = tab.main.locator("a.item")
    tab.go("actors").page.reload()
    tab.page.get_by_label("Namespace").select_option("crowd")
    for first, count in (("m000", 50), ("m050", 50)):
        expect(names.first).to_have_text(f"crowd/{first}")
        expect(names).to_have_count(count)
        tab.link("Next page").click()
    tab.page.reload()
    expect(names).to_have_count(20)
    expect(tab.link("Next page")).to_have_count(0)


@pytest.mark.slow
def test_tabs_sign_in_and_out_together(tab):
    other = Tab(tab.page.context, tab.origin).go("queues")
    expect(other.title).to_have_text("Queues")
    other.sign_out()
    expect(tab.title).to_have_text("Sign in")
    other.page.close()
    assert other.faults == []
    tab.expects_refusals = True
    expect(tab.sign_in("no-such-token").page.get_by_role("alert")).to_contain_text("does not know this token")


def test_a_page_that_came_in_the_clear_from_elsewhere_takes_no_token_and_spends_no_code(cluster, tab):
    link = cluster.cli("ui", "--print").stdout.strip()
    page, asked, origin = tab.page.context.new_page(), [], "http://dashboard.example.test"

    def as_a_proxy(route):
        """The browser itself makes no connection, and looks no name up."""
        asked.append(path := route.request.url.removeprefix(origin))
        reply = cluster.api(route.request.method, path, token="")
        route.fulfill(status=reply.status, headers=reply.headers, body=reply.body)

    with page:
        page.route("**/*", as_a_proxy)
        page.goto(link.replace(cluster.api_url, origin))
        expect(page.get_by_role("alert")).to_contain_text("would travel in the clear")
        assert (page.get_by_label("Token").count(), "code=" in page.url) == (0, False)
    assert ("code=" in link, [path for path in asked if path.endswith("sign-in") or "/v1/" in path]) == (True, [])
