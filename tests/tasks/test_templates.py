import random
from concurrent.futures import ThreadPoolExecutor

import jinja2
import pytest

from insidellms_ray.tasks import sandbox
from insidellms_ray.tasks.templates import compile_template

ROW = {"question": "What is 2 + 2?", "options": ["3", "4"], "pairs": {"a": 1, "b": 2}, "count": 3}


def render_template(source):
    return compile_template(source, "item.prompt", "quiz.yaml")(ROW, {})


@pytest.mark.parametrize(
    "source",
    [
        "{% for option in options %}{{ loop.index }}/{{ loop.length }} {{ option ~ '!' }}{% endfor %}",
        "{% for key, value in pairs.items() if value > 1 %}{{ key }}{% else %}none{% endfor %}",
        "{% set a, b = options %}{{ [a, b] + options }} {{ {'k': (a, b)} }} {{ count + 1 }}",
        "{% macro stars(n) %}{{ '*' ~ stars(n - 1) if n else '' }}{% endmacro %}{{ stars(count) }}",
        "{% for x in [[1], [2, [3]]] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% filter upper %}{{ question }}{% endfilter %}{% set text %}a{{ count }}{% endset %}{{ text }}",
        "> {{ '%05d%%' % count }} {{ '{:>8} in 123456'.format(count) }} {{ count % 2 }} {{ 2 ** count }}",
        "> {{ options | join(', ') | center(20) | replace('3', '5') }} {{ '-'.join(options) }} {{ '=' * 9 }}",
    ],
)
def test_limits_do_not_change_the_output(source):
    assert render_template(source) == jinja2.Template(source).render(ROW)


def render_in_thread(source):
    with ThreadPoolExecutor() as executor:
        return executor.submit(render_template, source).result()


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ ([range(99999)] * 99999) | map('sum') | sum }}",
        "{{ [range(99999)] * 99999 }}",
        "{{ ('a' * 99 ~ question) | regex_findall('^(a|aa)+$') }}",
    ],
)
def test_endless_template_is_stopped_on_any_thread(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_TEMPLATE_SECONDS", 0.1)
    with pytest.raises(ValueError, match=r"`item\.prompt` of quiz\.yaml.*over the limit"):
        render_in_thread(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 9 ** (9 ** 9) }}",
        "{% macro f(n) %}{{ f(n * n) }}{% endmacro %}{{ f(9) }}",
        "{{ 1 | round(-999999999) }}",
        "{{ question * 10**10 }}",
        "{{ [[0] * 99999] * 99999 }}",
        "{% for n in range(99999) %}{{ question * 99999 }}{% endfor %}",
        "{% macro f(text) %}{{ f(text ~ text) }}{% endmacro %}{{ f(question) }}",
        "{% set a = question %}" + "{% set a = a + a %}" * 60,
        "{% set a = question %}" + "{% set a = [a, a] %}" * 60 + "{{ a }}",
        "{{ 'a' | center(99999999999) }}",
        "{{ question.ljust(10**11) }}",
        "{{ '%099999999999d' % 1 }}",
        "{{ '%099999999999d' | format(1) }}",
        "{{ '{:99999999999}'.format(1) }}",
        "{{ ('a' * 999999) | replace('a', 'a' * 999999) }}",
        "{{ ('a' * 999999) | regex_replace('a', 'a' * 999999) }}",
        "{{ range(99999) | join('a' * 9999999) }}",
        "{{ range(99999) | map('center', 9999) | list | length }}",
    ],
    ids=lambda source: source[:60],
)
def test_huge_value_is_rejected_before_it_is_built(source):
    with pytest.raises(ValueError, match="over the limit"):
        render_in_thread(source)


def test_infinite_recursion_is_rejected():
    with pytest.raises(ValueError, match="recursion"):
        render_in_thread("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}")


def test_random_filter_is_repeatable_and_preserves_the_global_random_state():
    state = random.getstate()
    assert len({render_template("{{ range(1000) | random }}") for _ in range(5)}) == 1
    assert random.getstate() == state
