"""The flags of `tercet report`."""

from dataclasses import dataclass

from tyro.conf import Positional

from tercet.config.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    """Write one page that says whether runs worked: verdicts, curves, time, and answers before and after."""

    run_dir: Positional[tuple[str, ...]]
    """Output folders of runs, or folders that hold them."""
    output_path: str | None = None
    """The page. Unset, report.html in the folder, or in the current one if several are given."""
    plot_path: str | None = None
    """Also write step 3's reward and KL to this SVG file."""

    def __post_init__(self) -> None:
        if not self.run_dir:
            raise UsageError("No run is named. Give a run's --output_dir, as in: tercet report output/rlhf")
        for flag, suffix in (("output_path", ".html"), ("plot_path", ".svg")):
            if (path := getattr(self, flag)) is not None and not path.endswith(suffix):
                raise UsageError(f"--{flag} is {path!r}. Give a file name that ends in {suffix}.")
