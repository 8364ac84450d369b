"""A model's report as HTML: the summary, and a collapsible section for each kernel."""

from collections.abc import Sequence
from html import escape

from .. import text
from ..records import KernelReport
from . import svg


def page(summary: str, kernels: Sequence[KernelReport]) -> str:
    """Return the report as HTML. It uses no JavaScript, because notebooks strip scripts."""
    details = (
        f"<details><summary>{escape(text.headline(kernel))}</summary>"
        f"{svg.draw([kernel])}<pre>{escape(text.kernel_text(kernel))}</pre></details>"
        for kernel in kernels
        if kernel.buffers or kernel.own_bytes
    )
    table = f'<pre style="overflow-x: auto; white-space: pre">{escape(summary)}</pre>'
    return f"<div>{table}{''.join(details)}</div>"
