"""The comparison's table and chart. Times are milliseconds, by row and then by engine."""

from collections.abc import Mapping
from html import escape

from benchmarks.common import markdown

Times = Mapping[str, Mapping[str, float]]

PEERS = ("eager", "eager, CUDA graph", "compiled", "compiled, CUDA graph")  # from slowest to fastest


def engines(times: Times) -> tuple[list[str], list[str]]:
    """The peer's modes to show, and ours. Compiled code is shown at its best, as a graph."""
    seen = dict.fromkeys(engine for row in times.values() for engine in row)
    peers = [peer for peer in PEERS if peer in seen and not (peer == "compiled" and PEERS[-1] in seen)]
    return peers, [engine for engine in seen if engine not in PEERS]


def table(times: Times) -> str:
    """Each of our times is followed by how many times faster it is than each of the peer's last two modes."""
    peers, ours = engines(times)

    def cell(row: Mapping[str, float], engine: str) -> str:
        if engine not in row:
            return "-"
        ratios = [f"{row[peer] / row[engine]:.2f}x" if peer in row else "-" for peer in peers[-2:]]
        return f"{row[engine]:.2f}" + (f" ({', '.join(ratios)})" if ratios and engine in ours else "")

    rows = [[work, *(cell(row, engine) for engine in peers + ours)] for work, row in times.items()]
    text = markdown(["Work, in ms", *(f"diffusers {peer}" for peer in peers), *ours], rows)
    if peers and ours:
        text += f"\n\nIn brackets: speed relative to diffusers {'; and to diffusers '.join(peers[-2:])}."
    return text


def chart(times: Times, device: str) -> str:
    """An SVG of bars for each row: speed relative to the peer's best. Its colours suit light and dark pages."""
    peers, ours = engines(times)
    speeds = {
        work: {engine: min(best) / row[engine] for engine in ours + peers[::-1] if engine in row}
        for work, row in times.items()
        if (best := [row[peer] for peer in peers if peer in row])
    }
    left, pitch, width = 230, 18, 720
    unit = (width - left - 130) / max((speed for row in speeds.values() for speed in row.values()), default=1)

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'

    y = 16
    parts = [text(0, y, f"Speed on {device}, relative to the fastest mode of diffusers. Longer is faster.")]
    for work, row in speeds.items():
        y += pitch + 10
        parts.append(text(0, y, work, 'font-weight="bold"'))
        for engine, speed in row.items():
            y += pitch
            label, colour = (engine, "#2f81f7") if engine in ours else (f"diffusers {engine}", "#9198a1")
            parts += [
                text(left - 8, y, label, 'text-anchor="end"'),
                f'<rect x="{left}" y="{y - 11}" width="{speed * unit:.1f}" height="13" rx="2" fill="{colour}"/>',
                text(left + speed * unit + 6, y, f"{speed:.2f}x, {times[work][engine]:.1f} ms"),
            ]
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#768390"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y + 10}" {style}>'
    return "\n".join([head, *parts, "</svg>\n"])
