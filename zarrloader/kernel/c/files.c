/* Creates and writes the cache's files. Python would have to wait for the GIL after each system call. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "kernel.h"

static int closed(int fd, int status) {
    close(fd);
    return status;
}

int create_file(const char *path, int64_t size) {
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return fd < 0 ? errno : closed(fd, ftruncate(fd, size) ? errno : DONE);
}

int write_in_file(const char *path, int64_t offset, Memory data) {
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    return fd < 0 ? errno : closed(fd, pwrite(fd, data.bytes, data.size, offset) < 0 ? errno : DONE);
}
