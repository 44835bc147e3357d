import pytest

from berth.formats.foreign.ankaios.templates import Budget, render
from berth.model.errors import Invalid

VALUES = {
    "text": "a<b\nc\n",
    "ports": ["80", "443"],
    "cars": [{"name": "van", "doors": "3"}, {"name": "bus", "doors": "4"}],
    "big": "\n" * 100_000,
}


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{text}}", "a<b\nc\n"),
        ("{{cars.1.name}} {{cars.[0].name}} {{lookup ports 1}}", "bus van 443"),
        ("{{ports}} {{len ports}}", "[80, 443] 2"),
        ('{{#each cars}}{{#if (eq this.doors "4")}}{{name}}{{else}}-{{/if}}{{/each}}', "-bus"),
        ("{{#each cars as |car|}}{{@index}}{{car.name}}{{../ports.0}}{{/each}}", "0van801bus80"),
        ('{{#if (and (gt cars.0.doors 2.5) (ne "a.1" "a.[1]"))}}yes{{/if}}', "yes"),
        ("{{#if missing}}a{{else}}b{{/if}}", "b"),
        ("key: |\n  {{> indent content=text}}\nnext: 1", "key: |\n  a<b\n  c\nnext: 1"),
        ("{{#each ports}}\n- {{this}}\n{{/each}}\n", "- 80\n- 443\n"),
        ("\\{{a.1}} {{{{raw}}}}{{a.1}}{{{{/raw}}}}{{! a.1 }}", "{{a.1}} {{a.1}}"),
    ],
)
def test_a_template_renders_as_in_ankaios(template, text):
    assert render(template, VALUES, Budget()) == text


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{cars.2.name}}", '"cars.2.name", which is not defined'),
        ("{{#each missing}}{{/each}}", '"missing", which is not defined'),
        ("{{> indent content=missing}}", "not defined"),
        ('{{#if (eq missing "a")}}{{/if}}', "not defined"),
        ("{{text.__class__}}", "not defined"),
        ("{{> README.md}}", "could not be found"),
        ("{{#each ports}}{{/other}}", "closing tag other"),
        ("{{/}}", "incomplete"),
        ("{{#each @root.ports}}" * 30 + "{{/each}}" * 30, "too much work"),
        ('{{#*inline "a"}}{{> a}}{{> a}}{{/inline}}{{> a}}', "too deep"),
        ("{{#each @root.ports}}" * 6 + "{{@root.big}}" + "{{/each}}" * 6, "too much text"),
        (" " * 100_000 + "{{> indent content=big}}", "too much text"),
        ("{{text}}" * 2001, "2,000 tags"),
        ("{{not " + "(not " * 300 + "text" + ")" * 300 + "}}", "1,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_a_faulty_or_boundless_template_is_refused(template, cause):
    with pytest.raises(Invalid, match=cause):
        render(template, VALUES, Budget(steps=2000))


def test_slow_steps_are_bounded_by_the_clock():
    with pytest.raises(Invalid, match="too much work"):
        render("{{#each @root.ports}}" * 30 + "{{/each}}" * 30, VALUES, Budget(steps=10**12, cpu_s=0.01))
