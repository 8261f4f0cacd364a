/* Connect four by Monte Carlo tree search. Each thread plays its own games, and asks gpud about one
 * position at a time with a blocking call. gpud makes the batches.
 *
 *   connect4 play MODEL THREADS SIMULATIONS
 *       plays the newest version against itself, and writes a struct sample for each move
 *   connect4 match MODEL THREADS SIMULATIONS VERSION GAMES
 *       plays one version against the same search with random playouts, and prints its wins,
 *       draws and losses
 */
#include <gpud/gpud.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define ROWS 6
#define COLUMNS 7
#define CELLS (ROWS * COLUMNS)
#define MAX_THREADS 4096
#define MAX_SIMULATIONS 100000

#define EXPLORATION 2.0F
#define NOISE 0.25F      /* The share of the root's priors that is random, in self-play. */
#define OPENING_MOVES 12 /* In self-play, these are drawn in proportion to their visits. */

/* ---- The game ---- */

/* A column takes ROWS + 1 bits, so that no line runs on into the next. */
struct board {
    uint64_t mine, theirs; /* "Mine" is to move. */
    int moves;
};

static uint64_t cell(int row, int column)
{
    return UINT64_C(1) << (column * (ROWS + 1) + row);
}

static bool is_legal(struct board b, int column)
{
    return !((b.mine | b.theirs) & cell(ROWS - 1, column));
}

static struct board after(struct board b, int column)
{
    uint64_t taken = b.mine | b.theirs;
    return (struct board){b.theirs, b.mine | ((taken + cell(0, column)) & ~taken), b.moves + 1};
}

static bool is_lost(struct board b)
{
    static const int directions[] = {1, ROWS, ROWS + 1, ROWS + 2};
    for (int i = 0; i < 4; i++) {
        uint64_t pairs = b.theirs & b.theirs >> directions[i];
        if (pairs & pairs >> 2 * directions[i])
            return true;
    }
    return false;
}

static bool is_over(struct board b)
{
    return is_lost(b) || b.moves == CELLS;
}

static void draw_planes(struct board b, float planes[2][ROWS][COLUMNS])
{
    for (int row = 0; row < ROWS; row++) {
        for (int column = 0; column < COLUMNS; column++) {
            planes[0][row][column] = (b.mine & cell(row, column)) != 0;
            planes[1][row][column] = (b.theirs & cell(row, column)) != 0;
        }
    }
}

/* ---- Judging a position: both give priors, and a value from -1 to 1 for the side to move ---- */

static gpud_model *model;
static _Thread_local unsigned short seed[3];

static void check(gpud_status status, const gpud_error *err)
{
    if (status != GPUD_OK) {
        fprintf(stderr, "connect4: %s\n", err->message);
        _Exit(EXIT_FAILURE);
    }
}

static float ask_network(struct board b, float priors[COLUMNS])
{
    float planes[2][ROWS][COLUMNS], value = 0;
    draw_planes(b, planes);
    gpud_tensor input = {NULL, GPUD_FLOAT32, 4, {1, 2, ROWS, COLUMNS}, planes, sizeof planes};
    gpud_tensor outputs[] = {{.data = priors, .bytes = COLUMNS * sizeof *priors},
                             {.data = &value, .bytes = sizeof value}};
    gpud_error err;
    check(gpud_infer(model, &input, 1, outputs, 2, NULL, &err), &err);
    for (int column = 0; column < COLUMNS; column++)
        priors[column] = expf(priors[column]) + 1e-6F;
    return value;
}

static float play_out(struct board b, float priors[COLUMNS])
{
    int start = b.moves;
    for (int column = 0; column < COLUMNS; column++)
        priors[column] = 1;
    while (!is_over(b)) {
        int column = (int)(erand48(seed) * COLUMNS);
        b = is_legal(b, column) ? after(b, column) : b;
    }
    return !is_lost(b) ? 0.0F : (b.moves - start) % 2 ? 1.0F : -1.0F;
}

/* ---- The search ---- */

struct node {
    float priors[COLUMNS], totals[COLUMNS];
    int visits[COLUMNS], all_visits;
    struct node *children[COLUMNS];
};

struct tree {
    float (*judge)(struct board b, float priors[COLUMNS]);
    struct node *nodes; /* One for the root, and one for each simulation. */
    int count;
};

static int simulations;

static void normalize(struct board b, float shares[COLUMNS])
{
    float sum = 0;
    for (int column = 0; column < COLUMNS; column++)
        sum += shares[column] *= (float)is_legal(b, column);
    for (int column = 0; column < COLUMNS; column++)
        shares[column] /= sum;
}

static int most_promising(const struct node *node, struct board b)
{
    int best = -1;
    float best_score = 0, scale = EXPLORATION * sqrtf((float)node->all_visits + 1);
    for (int column = 0; column < COLUMNS; column++) {
        float visits = (float)node->visits[column];
        float score =
            node->totals[column] / fmaxf(visits, 1) + scale * node->priors[column] / (visits + 1);
        if (is_legal(b, column) && (best < 0 || score > best_score)) {
            best = column;
            best_score = score;
        }
    }
    return best;
}

/* Goes down to a position that is new or final, and returns its value for the side to move here. */
static float simulate(struct tree *tree, struct node **place, struct board b)
{
    if (is_over(b))
        return is_lost(b) ? -1 : 0;
    struct node *node = *place;
    if (!node) {
        node = *place = memset(&tree->nodes[tree->count++], 0, sizeof *node);
        float value = tree->judge(b, node->priors);
        normalize(b, node->priors);
        return value;
    }
    int column = most_promising(node, b);
    float value = -simulate(tree, &node->children[column], after(b, column));
    node->totals[column] += value;
    node->visits[column]++;
    node->all_visits++;
    return value;
}

static const struct node *search(struct tree tree, struct board b, float noise_share)
{
    struct node *root = NULL;
    simulate(&tree, &root, b);
    float noise[COLUMNS];
    for (int column = 0; column < COLUMNS; column++)
        noise[column] = 1e-6F - (float)log(1 - erand48(seed)); /* Dirichlet, once normalised. */
    normalize(b, noise);
    for (int column = 0; column < COLUMNS; column++)
        tree.nodes->priors[column] += noise_share * (noise[column] - tree.nodes->priors[column]);
    for (int i = 0; i < simulations; i++)
        simulate(&tree, &root, b);
    return tree.nodes;
}

static int most_visited(const struct node *root)
{
    int best = 0;
    for (int column = 1; column < COLUMNS; column++)
        best = root->visits[column] > root->visits[best] ? column : best;
    return best;
}

static int drawn_by_visits(const struct node *root)
{
    int column = 0;
    for (int left = (int)(erand48(seed) * root->all_visits); left >= root->visits[column]; column++)
        left -= root->visits[column];
    return column;
}

/* ---- Playing ---- */

/* All for the side to move. */
struct sample {
    float planes[2][ROWS][COLUMNS];
    float policy[COLUMNS];
    float search_value, result;
};

static atomic_int games_left, outcomes[3];

/* Returns false once nobody reads the games. */
static bool play_itself(struct node *nodes)
{
    struct sample game[CELLS];
    struct board b = {0};
    while (!is_over(b)) {
        const struct node *root = search((struct tree){ask_network, nodes}, b, NOISE);
        struct sample *sample = &game[b.moves];
        int best = most_visited(root);
        draw_planes(b, sample->planes);
        for (int column = 0; column < COLUMNS; column++)
            sample->policy[column] = (float)root->visits[column] / (float)root->all_visits;
        sample->search_value = root->totals[best] / (float)root->visits[best];
        b = after(b, b.moves < OPENING_MOVES ? drawn_by_visits(root) : best);
    }
    for (int move = 0; move < b.moves; move++)
        game[move].result = !is_lost(b) ? 0.0F : (b.moves - move) % 2 ? 1.0F : -1.0F;
    return fwrite(game, sizeof *game, (size_t)b.moves, stdout) > 0 && fflush(stdout) == 0;
}

/* The network moves first in every other game. Returns false once there are none left. */
static bool play_rival(struct node *nodes)
{
    int game = games_left--;
    if (game <= 0)
        return false;
    struct board b = {0};
    while (!is_over(b)) {
        struct tree tree = {(b.moves + game) % 2 ? play_out : ask_network, nodes};
        b = after(b, most_visited(search(tree, b, 0)));
    }
    outcomes[!is_lost(b) ? 1 : (b.moves + game) % 2 ? 0 : 2]++;
    return true;
}

static bool is_match;

static void *play_games(void *unused)
{
    static atomic_ushort threads;
    seed[0] = (unsigned short)time(NULL);
    seed[1] = threads++;
    seed[2] = (unsigned short)clock();
    struct node *nodes = malloc((size_t)(simulations + 1) * sizeof *nodes);
    check(nodes ? GPUD_OK : GPUD_NO_MEMORY, &(gpud_error){.message = "out of memory"});
    while (is_match ? play_rival(nodes) : play_itself(nodes))
        continue;
    free(nodes);
    return unused;
}

static long number(const char *word, long limit)
{
    char *end;
    long value = strtol(word, &end, 10);
    if (*end || value < 1 || value > limit) {
        fprintf(stderr, "connect4: '%s' is not a number from 1 to %ld\n", word, limit);
        exit(2);
    }
    return value;
}

int main(int argc, char **argv)
{
    is_match = argc == 7 && strcmp(argv[1], "match") == 0;
    if (!is_match && (argc != 5 || strcmp(argv[1], "play") != 0)) {
        fputs("Usage: connect4 play MODEL THREADS SIMULATIONS\n"
              "       connect4 match MODEL THREADS SIMULATIONS VERSION GAMES\n",
              stderr);
        return 2;
    }
    long count = number(argv[3], MAX_THREADS);
    simulations = (int)number(argv[4], MAX_SIMULATIONS);
    gpud_model_options options = {sizeof options};
    options.version = is_match ? (uint64_t)number(argv[5], INT64_MAX) : 0;
    games_left = is_match ? (int)number(argv[6], INT32_MAX) : 0;

    gpud_client *client;
    gpud_error err;
    check(gpud_connect(NULL, NULL, &client, &err), &err);
    check(gpud_model_open(client, argv[2], &options, &model, &err), &err);
    static pthread_t threads[MAX_THREADS];
    for (long i = 0; i < count; i++) {
        if (pthread_create(&threads[i], NULL, play_games, NULL) != 0)
            check(GPUD_NO_MEMORY, &(gpud_error){.message = "cannot start a thread"});
    }
    for (long i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    if (is_match)
        printf("%d %d %d\n", outcomes[0], outcomes[1], outcomes[2]);
    gpud_close(client);
    return 0;
}
