"""The report that `export_c` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportReport:
    """The memory use and accuracy of a header that `export_c` wrote. Print it for a summary.

    Args:
        function: The name of the C function.
        flash_bytes: The size of the constant arrays. The code is not included.
        stack_bytes: The size of the buffers on the stack. Saved registers and a few scalars are not
            included.
        max_error: With `integers`, the largest difference from the float model on the calibration
            rows, in the units of the output.
        rms_error: With `integers`, the root mean square of those differences.
        same_argmax: With `integers` and more than one output value, the fraction of the calibration
            rows on which the argmax is the same as the float model's.
        limits: With `integers`, a sentence for each matrix product that gives its largest possible
            sum, and where its inputs saturate.
        state_bytes: For a stream or a compiled function, the size of the state struct.
        raw_stack_bytes: With `integers`, the size of the raw function's buffers.
        float_layers: With `integers`, the layers that compute in float, wholly or in part.
    """

    function: str
    flash_bytes: int
    stack_bytes: int
    max_error: float | None = None
    rms_error: float | None = None
    same_argmax: float | None = None
    limits: tuple[str, ...] = ()
    state_bytes: int = 0
    raw_stack_bytes: int | None = None
    float_layers: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [
            f"{self.function} takes {self.flash_bytes:,} bytes of flash for its constants, and "
            f"{self.stack_bytes:,} bytes of stack for its buffers."
        ]
        if self.raw_stack_bytes is not None:
            lines.append(
                f"{self.function}_raw alone takes {self.raw_stack_bytes:,} bytes of stack."
            )
        if self.state_bytes:
            lines.append(f"Its state takes {self.state_bytes:,} bytes.")
        if self.max_error is not None:
            lines.append(
                f"On the calibration rows its error is at most {self.max_error:.3g}, and "
                f"{self.rms_error:.3g} as a root mean square."
            )
        if self.same_argmax is not None:
            lines.append(
                f"Its argmax is the same as the float model's on {self.same_argmax:.2%} of them."
            )
        if self.float_layers:
            lines.append(f"These stay in float: {'; '.join(self.float_layers)}.")
        return "\n".join([*lines, *self.limits])
