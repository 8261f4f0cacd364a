#include "proto/memfd.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/text.h"

size_t whole_pages(size_t bytes)
{
    return align_up(bytes, (size_t)sysconf(_SC_PAGESIZE));
}

gpud_status memfd_make(const char *name, size_t bytes, int *memfd, gpud_error *err)
{
    if (bytes > SIZE_MAX / 4)
        return error_set(err, GPUD_NO_MEMORY, "%zu bytes cannot fit in memory", bytes);
    int made = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (made >= 0 && ftruncate(made, (off_t)whole_pages(bytes)) == 0 &&
        fcntl(made, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
        *memfd = made;
        return GPUD_OK;
    }
    int cause = errno;
    if (made >= 0)
        close(made);
    return error_set(err, GPUD_NO_MEMORY, "cannot make %s of shared memory: %s",
                     bytes_label(bytes).chars, strerror(cause));
}

gpud_status memfd_map(int memfd, size_t bytes, void **memory, gpud_error *err)
{
    int flags = memfd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, memfd, 0);
    if (mapped == MAP_FAILED) {
        int cause = errno;
        gpud_status status = cause == ENOMEM ? GPUD_NO_MEMORY : GPUD_INVALID;
        return error_set(err, status, "cannot map %s: %s", bytes_label(bytes).chars,
                         strerror(cause));
    }
    *memory = mapped;
    return GPUD_OK;
}
