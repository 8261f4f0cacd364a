/* clients.h: the list that says who holds what. Thread: the loop. */
#pragma once

#include "device/stats.h"

/* Gives the client an id and, on a Unix socket, its process's number and name. */
void clients_add(struct stats *stats, struct client_stats *client, int socket);

void clients_remove(struct client_stats *client);

struct device_client;

/* Lets a new client share cached results with its user's others, if the kernel says who that is. */
void clients_note_user(struct device_client *client, int socket);
