#include "server/http/scraper.h"

#include <stdlib.h>

#include "server/metrics.h"

/* A sick GPU can hang its readings, and that is when the other metrics matter most. */
#define READING_PATIENCE_MS 1000

struct scraper {
    const struct stats *stats;
    struct backend *backend;
    struct list waiting;
    uv_timer_t patience;
    uv_work_t work;
    bool reading; /* The worker owns `readings`. */
    struct device_readings readings;
    int references; /* One for the timer, and one while `reading`. */
};

static void release(struct scraper *scraper)
{
    if (--scraper->references == 0)
        free(scraper);
}

static void answer_waiting(uv_timer_t *patience)
{
    struct scraper *scraper = patience->data;
    struct text body = {0};
    uv_timer_stop(patience);
    metrics_write(&body, scraper->stats, scraper->backend,
                  scraper->reading ? NULL : &scraper->readings);
    for (struct list *link; (link = list_pop(&scraper->waiting));) {
        struct exchange *exchange = CONTAINER_OF(link, struct exchange, in_scraper);
        exchange->content_type = METRICS_CONTENT_TYPE;
        exchange->reply.limit_bytes = body.length;
        if (body.failed)
            error_format(&exchange->error, GPUD_INTERNAL, "out of host memory");
        else
            blob_append(&exchange->reply, body.chars, body.length, &exchange->error);
        exchange_resume(exchange);
    }
    text_free(&body);
}

static void read_device(uv_work_t *work)
{
    struct scraper *scraper = work->data;
    scraper->backend->ops->read_device(scraper->backend, &scraper->readings);
}

static void on_device_read(uv_work_t *work, int status)
{
    struct scraper *scraper = work->data;
    (void)status;
    scraper->reading = false;
    if (!list_is_empty(&scraper->waiting))
        answer_waiting(&scraper->patience);
    release(scraper);
}

void route_metrics(struct exchange *exchange)
{
    struct scraper *scraper = exchange->http->scraper;
    if (list_is_empty(&scraper->waiting))
        uv_timer_start(&scraper->patience, answer_waiting, READING_PATIENCE_MS, 0);
    list_append(&scraper->waiting, &exchange->in_scraper);
    exchange_suspend(exchange);

    if (!scraper->reading) {
        scraper->reading = true;
        scraper->references++;
        uv_queue_work(scraper->patience.loop, &scraper->work, read_device, on_device_read);
    }
}

struct scraper *scraper_open(uv_loop_t *loop, const struct stats *stats, struct backend *backend)
{
    struct scraper *scraper = malloc(sizeof *scraper);
    if (!scraper)
        return NULL;
    *scraper = (struct scraper){stats, backend, .references = 1};
    list_init(&scraper->waiting);
    uv_timer_init(loop, &scraper->patience);
    scraper->patience.data = scraper->work.data = scraper;
    return scraper;
}

static void on_closed(uv_handle_t *handle)
{
    release(handle->data);
}

void scraper_close(struct scraper *scraper)
{
    list_init(&scraper->waiting);
    uv_close((uv_handle_t *)&scraper->patience, on_closed);
}
