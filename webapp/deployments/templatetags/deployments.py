from django import template

register = template.Library()


@register.filter(name="latency")
def format_latency(seconds: float | None) -> str:
    if not isinstance(seconds, int | float):
        return "–"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


@register.filter(name="cost")
def format_cost(amount: float | None) -> str:
    """Two decimals, or as many as it takes to show that a small amount is not zero."""
    if not isinstance(amount, int | float):
        return "–"
    return f"{amount:,.2f}" if amount == 0 or amount >= 0.1 else f"{amount:.6f}".rstrip("0").ljust(4, "0")
