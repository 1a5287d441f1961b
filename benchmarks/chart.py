"""Draws pipeclient's ratio to the fastest peer of each class, as an SVG bar chart."""

from html import escape
from math import log2

from .report import format_ratio

# Mid-tones on a transparent background are legible on light and dark pages.
TEXT_COLOR, BAR_COLORS = "#767f8b", ("#3b82f6", "#d97706")
WIDTH, LABEL_RIGHT, PLOT_LEFT, PLOT_WIDTH = 800, 280, 292, 350
TOP, BAR_HEIGHT, ROW_GAP = 60, 15, 9
TITLE = "pipeclient's rate as a multiple of the fastest peer's (log scale)"


def draw_text(x, y, text, anchor="start"):
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def draw_bar(x, y, width, color):
    size = f'width="{width:.1f}" height="{BAR_HEIGHT - 2}"'
    return f'<rect x="{x:.1f}" y="{y}" {size} rx="2" fill="{color}"/>'


def draw_chart(headlines):
    """`headlines[row][peer_class]` is `(peer, ratio)`. A loss extends to the left of the axis."""
    peer_classes = dict.fromkeys(name for bars in headlines.values() for name in bars)
    colors = dict(zip(peer_classes, BAR_COLORS, strict=False))
    exponents = [log2(ratio) for bars in headlines.values() for _, ratio in bars.values()]
    min_exponent, max_exponent = min(0, *exponents), max(1, *exponents)
    unit_width = PLOT_WIDTH / (max_exponent - min_exponent)
    axis_x = PLOT_LEFT - min_exponent * unit_width
    shapes = [f'<g font-weight="600">{draw_text(WIDTH / 2, 18, TITLE, "middle")}</g>']
    for index, (peer_class, color) in enumerate(colors.items()):
        x = 190 + 220 * index
        shapes += [draw_bar(x, 31, 13, color), draw_text(x + 19, 42, f"fastest {peer_class}")]
    y = TOP
    for row, bars in headlines.items():
        label_y = y + BAR_HEIGHT * len(bars) // 2 + 3
        shapes.append(draw_text(LABEL_RIGHT, label_y, row.replace("`", ""), "end"))
        for peer_class, (peer, ratio) in bars.items():
            left, right = sorted([axis_x, axis_x + log2(ratio) * unit_width])
            shapes += [
                draw_bar(left, y, right - left, colors[peer_class]),
                draw_text(right + 6, y + 11, f"{format_ratio(ratio)} {peer}"),
            ]
            y += BAR_HEIGHT
        y += ROW_GAP
    shapes += [
        f'<path d="M{axis_x:.1f} {TOP - 4}V{y}" stroke="{TEXT_COLOR}"/>',
        draw_text(axis_x, y + 14, format_ratio(1), "middle"),
    ]
    size = f'width="{WIDTH}" height="{y + 22}" viewBox="0 0 {WIDTH} {y + 22}"'
    style = f'font-family="system-ui, sans-serif" font-size="13" fill="{TEXT_COLOR}"'
    start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>'
    return "\n".join([start_tag, f"<title>{escape(TITLE)}</title>", *shapes, "</svg>\n"])
