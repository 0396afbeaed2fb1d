"""A mount like gcsfuse or SMB, which refuses hard links and locks."""

import errno
import fcntl
import os


def refuse_links_and_locks(set_attribute=setattr, calls=("link", "flock")):
    def refusing(code):
        def refuse(*arguments, **options):
            raise OSError(code, os.strerror(code))

        return refuse

    if "link" in calls:
        set_attribute(os, "link", refusing(errno.EPERM))
    if "flock" in calls:
        set_attribute(fcntl, "flock", refusing(errno.ENOSYS))
