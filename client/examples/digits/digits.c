/* digits.c: many threads share one client, and each classifies one handwritten digit at a time.
 * None of them makes a batch; the daemon does.
 */
#include <gpud/gpud.h>
#include <jansson.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    THREADS = 64,
    PASSES = 5,
    MAX_DIGITS = 2000,
    PIXELS = 64,
    CLASSES = 10
};

struct digits {
    size_t count;
    float images[MAX_DIGITS][PIXELS];
    float labels[MAX_DIGITS];
};

struct worker {
    pthread_t thread;
    gpud_model *model;
    const struct digits *digits;
    size_t first; /* Each starts elsewhere, so a batch holds different images. */
    size_t calls, right;
    gpud_status status;
    gpud_error err;
};

struct result {
    size_t calls, right;
    double seconds;
};

static double now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Reads rows of `width` numbers. Returns how many, or says what is wrong and returns 0. */
static size_t read_csv(const char *path, size_t width, float *numbers)
{
    FILE *file = fopen(path, "r");
    if (!file) {
        perror(path);
        return 0;
    }
    char line[1024];
    size_t rows = 0;
    bool valid = true;
    for (; valid && fgets(line, sizeof line, file); rows++) {
        char *end = line;
        valid = rows < MAX_DIGITS;
        for (size_t i = 0; valid && i < width; i++) {
            const char *start = end + (*end == ',');
            *numbers++ = strtof(start, &end);
            valid = end != start;
        }
        valid = valid && !end[strspn(end, "\r\n")];
    }
    fclose(file);
    if (valid && rows)
        return rows;
    fprintf(stderr, "%s:%zu: expected 1 to %d lines of %zu numbers\n", path, rows, MAX_DIGITS,
            width);
    return 0;
}

static bool read_digits(const char *images, const char *labels, struct digits *digits)
{
    digits->count = read_csv(images, PIXELS, (float *)digits->images);
    size_t label_count = digits->count ? read_csv(labels, 1, digits->labels) : 0;
    if (label_count && label_count != digits->count)
        fprintf(stderr, "there are %zu images, but %zu labels\n", digits->count, label_count);
    return label_count && label_count == digits->count;
}

static gpud_status classify(gpud_model *model, const float *image, int *digit, gpud_error *err)
{
    float probabilities[CLASSES] = {0};
    gpud_tensor input = {.dtype = GPUD_FLOAT32,
                         .rank = 2,
                         .shape = {1, PIXELS},
                         .data = (void *)image,
                         .bytes = PIXELS * sizeof *image};
    gpud_tensor output = {.data = probabilities, .bytes = sizeof probabilities};
    gpud_status status = gpud_infer(model, &input, 1, &output, 1, NULL, err);

    *digit = 0;
    for (int i = 1; i < CLASSES; i++) {
        if (probabilities[i] > probabilities[*digit])
            *digit = i;
    }
    return status;
}

static void *work(void *argument)
{
    struct worker *w = argument;
    for (; w->status == GPUD_OK && w->calls < PASSES * w->digits->count; w->calls++) {
        size_t i = (w->first + w->calls) % w->digits->count;
        int digit = 0;
        w->status = classify(w->model, w->digits->images[i], &digit, &w->err);
        w->right += digit == (int)w->digits->labels[i];
    }
    return NULL;
}

static gpud_status run_workers(gpud_model *model, const struct digits *digits,
                               struct result *result, gpud_error *err)
{
    struct worker workers[THREADS];
    gpud_status status = GPUD_OK;
    double start = now_seconds();
    size_t started = 0;
    for (; started < THREADS; started++) {
        struct worker *w = &workers[started];
        *w = (struct worker){.model = model, .digits = digits, .first = started};
        if (pthread_create(&w->thread, NULL, work, w) != 0) {
            *err = (gpud_error){status = GPUD_NO_MEMORY, "cannot start a thread"};
            break;
        }
    }
    for (size_t i = 0; i < started; i++) {
        pthread_join(workers[i].thread, NULL);
        result->calls += workers[i].calls;
        result->right += workers[i].right;
        if (workers[i].status != GPUD_OK) {
            status = workers[i].status;
            *err = workers[i].err;
        }
    }
    result->seconds = now_seconds() - start;
    return status;
}

static gpud_status print_result(gpud_client *client, const struct digits *digits,
                                struct result result, gpud_error *err)
{
    char *text = NULL;
    gpud_status status = gpud_report(client, "status", &text, err);
    if (status != GPUD_OK)
        return status;
    json_t *report = json_loads(text, 0, NULL);
    gpud_free(text);

    const char *kind = NULL, *name = NULL;
    double rows = 0, batches = 0;
    if (json_unpack(report, "{s:{s:s, s:s}, s:F, s:F}", "device", "kind", &kind, "name", &name,
                    "units", &rows, "batches", &batches) == 0) {
        double calls = (double)result.calls;
        printf("\n%d threads classified %zu held-out digits, one digit a call, in %zu calls.\n",
               THREADS, digits->count, result.calls);
        printf("  accuracy    %.2f%%\n", 100 * (double)result.right / calls);
        printf("  rate        %.0f digits/s\n", calls / result.seconds);
        printf("  mean batch  %.1f\n", rows / batches);
        printf("  device      %s (%s)\n\n", kind, name);
    } else {
        *err = (gpud_error){status = GPUD_INTERNAL, "cannot read the daemon's status report"};
    }
    json_decref(report);
    return status;
}

int main(int argc, char **argv)
{
    static struct digits digits;
    if (argc != 3) {
        fputs("Usage: digits IMAGES.csv LABELS.csv\n", stderr);
        return 2;
    }
    if (!read_digits(argv[1], argv[2], &digits))
        return 1;

    gpud_client *client = NULL;
    gpud_model *model = NULL;
    gpud_error err;
    struct result result = {0};
    bool failed = gpud_connect(NULL, NULL, &client, &err) ||
                  gpud_model_open(client, "digits", NULL, &model, &err) ||
                  run_workers(model, &digits, &result, &err) ||
                  print_result(client, &digits, result, &err);
    if (failed)
        fprintf(stderr, "digits: %s\n", err.message);
    gpud_close(client);
    return failed;
}
