import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from ailia_py.chat.templates import budget
from ailia_py.chat.templates.template import Template
from ailia_py.errors import BrokenFileError, InvalidInputError


def repeated(step, start="'ab'", times=200):
    return (
        f"{{% set n = namespace(x={start}) %}}{{% for i in range({times}) %}}"
        f"{{% set n.x = {step} %}}{{% endfor %}}{{{{ n.x }}}}"
    )


BIG = "{% set s = 'x' * 500000 %}"
ENDLESS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(1) }}",
    "{% macro f(n) %}{% if n %}{{ f(n-1) }}{{ f(n-1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}",
    "{% set r = range(30000) | list %}{{ r | map('string') | select('in', r) | list }}",
    "{{ ([[1]] * 15000) | sum(start=[]) }}",
    "{{ 9 ** (9 ** 9) }}",
    repeated("n.x * n.x", "3"),
]
GREEDY = [
    "{{ 'x' * 10**10 }}",
    "{{ 10**10 * [1] }}",
    *map(repeated, ["n.x + n.x", "n.x ~ n.x", "[n.x, n.x]", "(n.x, n.x)", "dict(a=n.x, b=n.x)"]),
    *map(repeated, ["[n.x, n.x] | join", "n.x | tojson", "'%s%s' % (n.x, n.x)"]),
    *map(repeated, ["n.x.replace('a', n.x)", "n.x | replace(new=n.x, old='')", "n.x.join(n.x)"]),
    "{% macro f() %}{{ f(varargs, varargs) if varargs != 1 }}{% endmacro %}{{ f() }}",
    "{% set n = namespace(x='a') %}{% for i in range(99) %}"
    "{% set n.x %}{{ n.x }}{{ n.x }}{% endset %}{% endfor %}",
    *(f"{{{{ 'x'.{name}(10**10) }}}}" for name in ("center", "ljust", "rjust", "zfill")),
    *(
        f"{{{{ 'x' | {name}(10**10) }}}}"
        for name in ("center", "indent", "tojson(indent=10**10) | trim")
    ),
    "{{ '\t'.expandtabs(10**9) }}",
    "{{ [1] | batch(10**10, 0) | list }}",
    "{{ [1] | slice(10**10) | list }}",
    "{{ '%9999999999d' % 1 }}",
    "{{ '%*d' | format(10**9, 1) }}",
    "{{ '{:>9999999999}'.format(1) }}",
    "{{ '{::>{}}'.format(1, 10**9) }}",
    BIG + "{{ ('{0}' * 9999).format(s) }}",
    BIG + "{{ ('\n' * 9999) | indent(s, blank=true) }}",
    BIG + "{{ range(9999) | join(s) }}",
    BIG + "{{ range(9999) | list | tojson(separators=(s, ':')) }}",
    BIG + "{{ range(9999) | map('replace', '', s[:99999]) | list }}",
    BIG + "{% for i in range(9999) %}{{ s }}{% endfor %}",
    BIG
    + "{% macro f(n) %}{% set t = s ~ n %}{% set u = s[n:] %}{{ f(n+1) }}{% endmacro %}{{ f(1) }}",
]
PRYING = [
    "{{ ''.__class__.__mro__ }}",
    "{{ raise_exception.__globals__.keys() }}",
    "{{ (cycler | attr('__init__')).__globals__ }}",
    "{{ '{0.__class__.__base__}'.format(1) }}",
    "{{ ([1] | select).gi_frame.f_globals }}",
    "{{ messages.append(1) }}",
    "{{ (1).to_bytes(10**10) }}",
]


@pytest.mark.parametrize("source", ENDLESS + PRYING)
def test_a_template_is_stopped_on_any_thread(source, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.05)
    with ThreadPoolExecutor(1) as pool, pytest.raises(BrokenFileError, match="stopped"):
        pool.submit(Template(source).render, messages=[]).result()


@pytest.mark.parametrize("source", GREEDY)
def test_a_template_cannot_fill_memory(source):
    template = Template(source)
    tracemalloc.start()
    try:
        with pytest.raises(BrokenFileError, match=r"stopped: it (builds|uses|formats)"):
            template.render()
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_no_file_can_be_included():
    with pytest.raises(InvalidInputError, match="no loader"):
        Template("{% include 'pyproject.toml' %}").render()


def test_the_helpers_match_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    source = """
        {% for m in messages %}
            {% if loop.index == 2 %}{% continue %}{% elif loop.index > 3 %}{% break %}{% endif %}
            {% generation %}{{ m | tojson }}{{ m | tojson(indent=2) }}{% endgeneration %}
            {{ '%-6s|' % m.role ~ '{:>8}'.format(m.content) ~ (m.content | center(9)) }}
            {% filter upper %}{{ m.content[::-1] }}{% endfilter %}
        {% endfor %}
        {% set n = namespace(found=false, at=0) %}
        {% for i in range(9) %}{% if not n.found %}
            {% set n.found = i == 3 %}{% set n.at = i %}
        {% endif %}{% endfor %}
        {{ n.at }}{{ messages | map(attribute='role') | join(', ') }}{{ '-'.join(['a', 'b']) }}
    """
    messages = [{"role": "user", "content": f"<é{i}>"} for i in range(5)]
    expected = render_jinja_template([messages], chat_template=source)[0][0]
    assert Template(source).render(messages=messages) == expected
    assert Template("{{ strftime_now('%Y') }}").render() == str(datetime.now().year)


def test_a_template_that_accumulates_a_long_history_renders():
    source = (
        "{% set n = namespace(x='') %}{% for m in messages %}{% set n.x = n.x + m ~ '.' %}"
        "{% endfor %}{{ n.x }}"
    )
    assert len(Template(source).render(messages=["x" * 499] * 1000)) == 500_000


def test_errors_name_their_cause():
    with pytest.raises(InvalidInputError, match="Roles must alternate"):
        Template("{{ raise_exception('Roles must alternate') }}").render()
    for source in ("{% if %}", "{{ " + "(" * 5000 + " }}", "x" * 300_000):
        with pytest.raises(BrokenFileError, match="chat template"):
            Template(source)
