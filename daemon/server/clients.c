#include "server/clients.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "device/clients/client.h"
#include "server/credentials.h"

/* The name stays empty where /proc hides other processes. */
static void read_name(struct client_stats *client)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/comm", client->pid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return;
    ssize_t length = read(file, client->name, sizeof client->name - 1);
    close(file);
    for (ssize_t i = 0; i < length; i++) {
        if (client->name[i] < ' ' || client->name[i] > '~')
            client->name[i] = client->name[i] == '\n' ? '\0' : '?';
    }
}

void clients_note_user(struct device_client *client, int socket)
{
    uid_t user;
    if (credentials_user(socket, &user))
        client->user = user;
}

void clients_add(struct stats *stats, struct client_stats *client, int socket)
{
    client->id = ++stats->last_client;
    struct ucred process;
    socklen_t bytes = sizeof process;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &process, &bytes) == 0 && process.pid > 0) {
        client->pid = process.pid;
        read_name(client);
    }
    client->link = &stats->clients;
    client->next = stats->clients;
    if (client->next)
        client->next->link = &client->next;
    stats->clients = client;
}

void clients_remove(struct client_stats *client)
{
    *client->link = client->next;
    if (client->next)
        client->next->link = client->link;
}
