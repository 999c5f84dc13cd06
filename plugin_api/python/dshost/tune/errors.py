"""The exit statuses, which are dshost's own, and the errors that lead to them."""

FINISHED, FAILED, USAGE, STOPPED, QUIT = 0, 1, 2, 75, 130


class SearchError(Exception):
    status = FAILED


class UsageError(SearchError):
    """The user must change the command, or a file that it names."""

    status = USAGE
