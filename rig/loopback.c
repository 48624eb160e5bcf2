/* Preloaded into the rig's daemons, so that they listen on 127.0.0.1 only.
 * Grid Engine has no setting for that, and Slurm's follows the host name's address. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

/* Jobs must be free to listen where they choose. */
__attribute__((constructor)) static void spare_children(void)
{
    unsetenv("LD_PRELOAD");
}

int bind(int fd, const struct sockaddr *address, socklen_t size)
{
    int (*next_bind)(int, const struct sockaddr *, socklen_t) = dlsym(RTLD_NEXT, "bind");
    struct sockaddr_in narrowed;

    if (address->sa_family == AF_INET && size >= sizeof narrowed) {
        memcpy(&narrowed, address, sizeof narrowed);
        if (narrowed.sin_addr.s_addr == htonl(INADDR_ANY)) {
            narrowed.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
            return next_bind(fd, (struct sockaddr *)&narrowed, sizeof narrowed);
        }
    }
    return next_bind(fd, address, size);
}
