#include "models/unloaded.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>

#include "models/disk.h"
#include "models/record.h"

struct unloaded_names {
    pthread_mutex_t lock;
    json_t *numbers; /* By name, oldest first. */
    char path[PATH_MAX];
};

gpud_status unloaded_open(const char *folder, struct unloaded_names **out, gpud_error *err)
{
    struct unloaded_names *names = *out = calloc(1, sizeof *names);
    if (!names)
        return error_no_memory(err);
    pthread_mutex_init(&names->lock, NULL);
    snprintf(names->path, sizeof names->path, "%s/unloaded.json", folder);
    gpud_status status = disk_read_json(names->path, &names->numbers, err);
    if (status != GPUD_OK)
        return status;
    if (!names->numbers && !(names->numbers = json_object()))
        return error_no_memory(err);
    bool is_valid = json_is_object(names->numbers);
    const char *name;
    json_t *number;
    json_object_foreach (names->numbers, name, number)
        is_valid &= json_integer_value(number) > 0 && json_integer_value(number) <= MAX_VERSION;
    if (!is_valid)
        return error_set(err, GPUD_INVALID, "%s is damaged: expected a number for each name",
                         names->path);
    return GPUD_OK;
}

uint64_t unloaded_last_version(struct unloaded_names *names, const char *name)
{
    pthread_mutex_lock(&names->lock);
    json_int_t number = json_integer_value(json_object_get(names->numbers, name));
    pthread_mutex_unlock(&names->lock);
    return (uint64_t)number;
}

gpud_status unloaded_add(struct unloaded_names *names, const char *name, uint64_t last_version,
                         gpud_error *err)
{
    pthread_mutex_lock(&names->lock);
    json_t *numbers = names->numbers;
    json_object_del(numbers, name);
    while (json_object_size(numbers) >= MAX_UNLOADED_NAMES)
        json_object_del(numbers, json_object_iter_key(json_object_iter(numbers)));
    bool is_set = json_object_set_new(numbers, name, json_integer((json_int_t)last_version)) == 0;
    gpud_status status = disk_write_json(names->path, is_set ? numbers : NULL, err);
    pthread_mutex_unlock(&names->lock);
    return status;
}

void unloaded_close(struct unloaded_names *names)
{
    if (!names)
        return;
    pthread_mutex_destroy(&names->lock);
    json_decref(names->numbers);
    free(names);
}
