"""Helpers that read tables and plots from a dashboard page."""


def get_traces(page, section, panel=0):
    plot = page.locator(f"{section} .js-plotly-plot").nth(panel)
    return plot.evaluate("plot => plot.data")


def get_trace(page, section, name):
    return next(trace for trace in get_traces(page, section) if trace.get("name") == name)


def get_y_range(page, section):
    plot = page.locator(f"{section} .js-plotly-plot").first
    return plot.evaluate("plot => plot.layout.yaxis.range")


def locate_ticks(page, axis):
    return page.locator("#policy .plot").first.locator(f".{axis}tick text")


def locate_rows(page, section):
    return page.locator(f"{section} tbody tr")


def hover_plot(page, section, x_fraction=0.5):
    """Hover at mid-height of the section's first plot and return the tooltip."""
    area = page.locator(f"{section} .nsewdrag").first
    size = area.bounding_box()
    area.hover(position={"x": size["width"] * x_fraction, "y": size["height"] / 2}, force=True)
    return page.locator(f"{section} .hovertext")
