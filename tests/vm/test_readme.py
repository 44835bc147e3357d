from tests.e2e.test_readme import PRINTED, as_one_script


def test_the_readme_does_what_it_says_in_roots_login_shell(shells, start):
    try:
        shown = shells["root"].run("\n".join([*as_one_script(), "wait $!", "deactivate"]))
    finally:
        shells["root"].run("berth down; rm -r ~/.local/state/berth")
    assert [line for line in shown.splitlines() if line in PRINTED] == PRINTED, shown
    assert "Traceback" not in shown
