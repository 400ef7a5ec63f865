"""One bar chart: how many times less coracle takes than the peer, on a logarithmic scale."""

import math
from html import escape

from .report import number
from .rows import Row

WIDTH, LEFT, RIGHT, TOP, PITCH, BAR = 860, 290, 60, 78, 30, 11
COLOURS = {"in a cluster": "#1f6fb2", "alone": "#e8913a"}
# By whether the bound is the aim.
MARKS = {False: 'stroke="#111" stroke-width="2"', True: 'stroke="#111" stroke-width="2" stroke-dasharray="2 2"'}
GRID = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10000)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def upright(x: float, top: float, bottom: float, style: str) -> str:
    return f'<path d="M{x:.1f} {top:.0f}V{bottom:.0f}" {style}/>'


def bar(left: float, right: float, top: float, colour: str) -> str:
    return f'<rect x="{left:.1f}" y="{top:.0f}" width="{right - left:.1f}" height="{BAR}" fill="{colour}"/>'


def gains(row: Row) -> dict[str, float]:
    """By colour."""
    pairs = zip(COLOURS.values(), row.cells, strict=True)
    return {colour: row.peer / cell.value for colour, cell in pairs if row.compares and row.peer and cell.value}


def goals(row: Row) -> dict[bool, float]:
    limits = {is_aim: bound.limit(row.peer) for is_aim, bound in ((False, row.must), (True, row.aim)) if bound}
    return {is_aim: row.peer / limit for is_aim, limit in limits.items() if row.peer and limit}


def legend() -> list[str]:
    parts = []
    for x, (mode, colour) in zip((LEFT, LEFT + 130), COLOURS.items(), strict=True):
        parts += [bar(x, x + 18, 40, colour), text(x + 24, 50, mode)]
    for x, is_aim, name in ((LEFT + 230, False, "must reach"), (LEFT + 340, True, "aim")):
        parts += [upright(x, 37, 54, MARKS[is_aim]), text(x + 8, 50, name)]
    return parts


def svg(table: list[Row]) -> str:
    rows = [row for row in table if gains(row)]
    values = [1, 10, *(value for row in rows for value in (*gains(row).values(), *goals(row).values()))]
    low, high, bottom = math.log(min(values) / 1.1), math.log(max(values)), TOP + PITCH * len(rows)

    def x(times: float) -> float:
        return LEFT + (math.log(times) - low) / (high - low) * (WIDTH - LEFT - RIGHT)

    parts = [text(16, 24, "How many times less coracle takes than the peer", 'font-size="16" font-weight="bold"')]
    parts += legend()
    for times in (times for times in GRID if low <= math.log(times) <= high):
        parts.append(upright(x(times), TOP - 8, bottom, f'stroke="{"#777" if times == 1 else "#ddd"}"'))
        parts.append(text(x(times), bottom + 16, f"{times:g}\u00d7", 'text-anchor="middle" fill="#555"'))
    for index, row in enumerate(rows):
        middle, bars, marks = TOP + PITCH * index + BAR, gains(row), goals(row)
        parts.append(text(LEFT - 10, middle + 4, row.title, 'text-anchor="end"'))
        for place, (colour, times) in enumerate(bars.items()):
            top, (left, right) = middle + BAR * (place - len(bars) / 2), sorted((x(1), x(times)))
            # A label steps past any mark that it would touch.
            end = right
            for mark in sorted(map(x, marks.values())):
                end = mark if end - 2 < mark < end + 44 else end
            parts += [bar(left, right, top, colour), text(end + 5, top + 9, f"{number(times)}\u00d7", 'font-size="10"')]
        parts += [upright(x(goal), middle - BAR - 2, middle + BAR + 2, MARKS[is_aim]) for is_aim, goal in marks.items()]
    size = f'width="{WIDTH}" height="{bottom + 28}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
