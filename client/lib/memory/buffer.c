#include "lib/memory/buffer.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/client.h"
#include "lib/memory/scratch.h"
#include "proto/memfd.h"

struct buffer {
    void *memory;
    size_t bytes;
    int memfd; /* Kept, to offer it to the next daemon. -1 for ordinary memory. */
    remote_id region;
};

/* How many entries start at or before the address. */
static size_t count_up_to(const struct buffer_table *table, uintptr_t address)
{
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (table->entries[middle].start <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct buffer *find(const struct buffer_table *table, uintptr_t address)
{
    for (;; sched_yield()) {
        unsigned changes = table->changes;
        size_t count = count_up_to(table, address);
        const struct buffer_entry *entry = count ? &table->entries[count - 1] : NULL;
        struct buffer *buffer = entry && address < entry->end ? entry->buffer : NULL;
        if (changes % 2 == 0 && table->changes == changes)
            return buffer;
    }
}

static void set_entry(struct buffer_entry *entry, struct buffer *buffer)
{
    entry->start = (uintptr_t)buffer->memory;
    entry->end = (uintptr_t)buffer->memory + buffer->bytes;
    entry->buffer = buffer;
}

static bool insert(struct buffer_table *table, struct buffer *buffer)
{
    if (table->count == MAX_BUFFERS)
        return false;
    size_t place = count_up_to(table, (uintptr_t)buffer->memory);
    table->changes++;
    for (size_t i = table->count++; i > place; i--)
        set_entry(&table->entries[i], table->entries[i - 1].buffer);
    set_entry(&table->entries[place], buffer);
    table->changes++;
    return true;
}

/* NULL unless a buffer starts at the address. */
static struct buffer *extract(struct buffer_table *table, uintptr_t address)
{
    size_t after = count_up_to(table, address);
    if (after == 0 || table->entries[after - 1].start != address)
        return NULL;
    struct buffer *buffer = table->entries[after - 1].buffer;
    table->changes++;
    for (size_t i = after; i < table->count; i++)
        set_entry(&table->entries[i - 1], table->entries[i].buffer);
    table->count--;
    table->changes++;
    return buffer;
}

static gpud_status offer(struct buffer *buffer, struct link *link, uint64_t deadline_ns,
                         uint32_t *region, gpud_error *err)
{
    gpud_status status = region_add(link, buffer->memfd, buffer->bytes, deadline_ns, region, err);
    if (status == GPUD_OK)
        remote_id_set(&buffer->region, link, *region);
    return status;
}

gpud_status buffers_locate(struct buffer_table *table, struct link *link, const void *data,
                           size_t bytes, uint64_t deadline_ns, struct placement *out,
                           gpud_error *err)
{
    struct buffer *buffer = find(table, (uintptr_t)data);
    out->shared = buffer && buffer->memfd >= 0;
    if (!out->shared)
        return GPUD_OK;
    out->offset = (size_t)((const char *)data - (const char *)buffer->memory);
    if (bytes > buffer->bytes - out->offset)
        return error_set(err, GPUD_INVALID, "%zu bytes at offset %zu do not fit in a buffer of %zu",
                         bytes, out->offset, buffer->bytes);
    if (remote_id_get(&buffer->region, link, &out->region))
        return GPUD_OK;

    gpud_status status = lock_by(&link->setup_lock, deadline_ns, link->interrupt, err);
    if (status != GPUD_OK)
        return status;
    if (!remote_id_get(&buffer->region, link, &out->region))
        status = offer(buffer, link, deadline_ns, &out->region, err);
    pthread_mutex_unlock(&link->setup_lock);
    return status;
}

void buffers_make_private(struct buffer_table *table)
{
    for (size_t i = 0; i < table->count; i++) {
        struct buffer *buffer = table->entries[i].buffer;
        if (buffer->memfd < 0 || mmap(buffer->memory, buffer->bytes, PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_FIXED, buffer->memfd, 0) == MAP_FAILED)
            continue;
        close(buffer->memfd);
        buffer->memfd = -1;
    }
}

static void free_buffer(struct buffer *buffer)
{
    if (buffer->memory)
        munmap(buffer->memory, buffer->bytes);
    if (buffer->memfd >= 0)
        close(buffer->memfd);
    free(buffer);
}

void buffers_free(struct buffer_table *table)
{
    for (size_t i = 0; i < table->count; i++)
        free_buffer(table->entries[i].buffer);
}

static void withdraw_and_free(gpud_client *client, struct buffer *buffer)
{
    for (size_t i = 0; i < client->route_count; i++) {
        struct link *link = client->routes[i].link;
        uint32_t region;
        if (link && remote_id_get(&buffer->region, link, &region))
            region_remove(link, region, client_deadline(client));
    }
    free_buffer(buffer);
}

static gpud_status make_buffer(gpud_client *client, struct buffer *buffer, gpud_error *err)
{
    uint64_t deadline_ns = client_deadline(client);
    struct link *link;
    uint32_t region;
    gpud_status status = client_link(client, deadline_ns, &link, err);
    if (status == GPUD_OK && link->bell >= 0)
        status = memfd_make("gpud-buffer", buffer->bytes, &buffer->memfd, err);
    if (status == GPUD_OK)
        status = memfd_map(buffer->memfd, buffer->bytes, &buffer->memory, err);
    if (status == GPUD_OK && buffer->memfd >= 0)
        status = offer(buffer, link, deadline_ns, &region, err);
    /* If that daemon is going, the buffer's first call offers it to the next. */
    if (status != GPUD_OK && !(status == GPUD_UNAVAILABLE && buffer->memory))
        return status;

    pthread_mutex_lock(&client->lock);
    bool inserted = insert(&client->buffers, buffer);
    pthread_mutex_unlock(&client->lock);
    if (!inserted)
        return error_set(err, GPUD_NO_MEMORY, "this client has %d buffers, which is the limit",
                         MAX_BUFFERS);
    return GPUD_OK;
}

gpud_status gpud_buffer_alloc(gpud_client *client, size_t bytes, void **buffer, gpud_error *err)
{
    if (buffer)
        *buffer = NULL;
    if (!client || !buffer)
        return missing(err, "client or buffer");
    struct buffer *made = malloc(sizeof *made);
    if (!made)
        return error_no_memory(err);
    *made = (struct buffer){.bytes = max_size(bytes, 1), .memfd = -1};
    gpud_status status = make_buffer(client, made, err);
    if (status == GPUD_OK)
        *buffer = made->memory;
    else
        withdraw_and_free(client, made);
    return status;
}

gpud_status gpud_buffer_free(gpud_client *client, void *buffer, gpud_error *err)
{
    if (!buffer)
        return GPUD_OK;
    if (!client)
        return missing(err, "client");
    pthread_mutex_lock(&client->lock);
    struct buffer *found = extract(&client->buffers, (uintptr_t)buffer);
    pthread_mutex_unlock(&client->lock);
    if (!found)
        return error_set(err, GPUD_INVALID, "%p is not the start of one of this client's buffers",
                         buffer);
    withdraw_and_free(client, found);
    return GPUD_OK;
}
