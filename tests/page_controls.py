"""Moving the site's controls in a browser, and reading the numbers that they show."""

import itertools

RESULTS = """root => Object.fromEntries(
    [...root.querySelectorAll('[data-name]')].map(n => [n.dataset.name, n.dataset.value]))"""
# Set the inputs as a user's events do, and read what the control then shows.
SWEEP = f"""(root, settings) => settings.map(setting => {{
    let input;
    for (const [name, value] of Object.entries(setting)) {{
        input = root.querySelector(`[name="${{name}}"]`);
        input[input.type === "checkbox" ? "checked" : "value"] = value;
    }}
    input.dispatchEvent(new Event("input", {{ bubbles: true }}));
    return ({RESULTS})(root);
}})"""


def sweep(root, **ranges):
    """Yield each combination of the values, with the numbers shown. A slider takes a value's position."""
    combinations = list(itertools.product(*(enumerate(values) for values in ranges.values())))
    settings = [
        {
            n.replace("_", "-"): v if isinstance(v, str | bool) else i
            for n, (i, v) in zip(ranges, each, strict=True)
        }
        for each in combinations
    ]
    for each, shown in zip(combinations, root.evaluate(SWEEP, settings), strict=True):
        yield [value for _, value in each], {name: float(value) for name, value in shown.items()}
