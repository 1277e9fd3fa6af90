"""Generates Python functions that evaluate linear expressions before a launch."""

from tritonkit.compiler.analysis.integer.expressions import LaunchConstant, LinearExpression


class ExpressionWriter:
    """Builds source lines from integers and generated names. No text of the kernel reaches `exec`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[object, str] = {}

    def bind_expression(self, expression: str) -> str:
        """Return a name or literal for `expression`, and assign it to a variable on first use."""
        if expression.lstrip("-").isalnum():
            return expression
        if expression not in self._names:
            self._names[expression] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[expression]} = {expression}")
        return self._names[expression]

    def emit_input(self, symbol: LaunchConstant) -> str:
        """Return the name of `symbol`, which has no operands."""
        return self.bind_expression(symbol.template)

    def _emit_symbol(self, symbol: LaunchConstant) -> str:
        """Return the name of `symbol`. On first use, emit its computation."""
        if symbol not in self._names:
            operands = [self.bind_expression(self.emit_sum(expression)) for expression in symbol.operands]
            name = self.bind_expression(symbol.template.format(*operands)) if operands else self.emit_input(symbol)
            self._names[symbol] = name
        return self._names[symbol]

    def emit_sum(self, expression: LinearExpression) -> str:
        text = ""
        for symbol, coefficient in sorted(expression.terms, key=lambda term: term[1] < 0):
            assert isinstance(symbol, LaunchConstant)
            multiplier = f"{abs(coefficient)}*" if abs(coefficient) != 1 else ""
            text += f"{'+' if coefficient > 0 else '-'}{multiplier}{self._emit_symbol(symbol)}"
        return (text + f"{expression.constant:+}" * (expression.constant != 0 or not text)).removeprefix("+")
