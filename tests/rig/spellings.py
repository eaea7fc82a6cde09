"""Generate the ways in which people write options."""

from hypothesis import strategies as st


@st.composite
def spelled(draw, grammar, options):
    """Words for `options`, which are pairs of a name and a value. A switch has None for that."""
    letters = {name: letter for letter, name in grammar.short.items()}
    words, cluster = [], False
    for name, value in options:
        flag = f"--{name}"
        if short := name in letters and draw(st.booleans()):
            flag = (words.pop() if cluster and draw(st.booleans()) else "-") + letters[name]
        if value is None:
            forms = [[flag], [flag], [f"{flag}=true"]]
        else:
            forms = [[flag, value]]
            forms += [[f"{flag}={value}"]] if value or not short else []
            forms += [[flag + value]] if short and value[:1] not in ("", "=") else []
        form = draw(st.sampled_from(forms))
        words += form
        cluster = short and form == [flag]
    return words
