"""Progress bars, on stderr."""

import sys

from tqdm import tqdm


def progress(description: str, total: int, unit: str) -> tqdm:
    """A bar for long work. Redirected to a log, it reports twice a minute and short work stays silent."""
    live = sys.stderr.isatty()
    pause = 0.2 if live else 30
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        leave=False,
        delay=pause,
        mininterval=pause,
        maxinterval=pause,
    )
