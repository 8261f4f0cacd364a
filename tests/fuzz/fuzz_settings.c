/* Settings, read both as the daemon's INI file and as a model's record in the state directory. */
#include "config/file.h"
#include "fuzz.h"
#include "models/record.h"

static void read_as_ini(const uint8_t *data, size_t bytes)
{
    struct config config = {0};
    gpud_error err = {0};
    gpud_status status = config_file_read(&config, fuzz_file("gpud.ini", data, bytes), &err);
    REQUIRE(status == GPUD_OK || (err.status == status && err.message[0]));
    config_free(&config);
}

/* What was read must come back the same from its own JSON. */
static void write_and_read(const struct record *record)
{
    struct record again = {0};
    json_t *first = record_to_json(record);
    REQUIRE(first && record_from_json(first, &again, NULL) == GPUD_OK);
    json_t *second = record_to_json(&again);
    REQUIRE(json_equal(first, second));
    json_decref(first);
    json_decref(second);
}

static void read_as_record(const uint8_t *data, size_t bytes)
{
    struct record record = {0};
    gpud_error err;
    json_t *json = json_loadb((const char *)data, bytes, 0, NULL);
    if (json && record_from_json(json, &record, &err) == GPUD_OK)
        write_and_read(&record);
    json_decref(json);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    read_as_ini(data, bytes);
    read_as_record(data, bytes);
    return 0;
}
