"""The CANN release that the compiler plans for: the live platform's, or else the newest."""

NEWEST_RELEASE = 9, 1

_release: tuple[int, int] = NEWEST_RELEASE


def cann_release() -> tuple[int, int]:
    return _release


def set_cann_release(release: tuple[int, int]) -> None:
    global _release
    _release = release
