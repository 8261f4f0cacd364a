#include "cli/files/pieces.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "cli/files/encoding.h"
#include "cli/files/json.h"

#define PIECE_BYTES (256 * KIB)

/* A piece has at least this many lines, so that the first reaches below a very wide table's
 * headings. */
#define LEAST_CSV_LINES 16

struct piece_reader {
    const struct store *file;
    size_t offset, line; /* Where the next piece begins. */
    enum text_format format;
    bool has_documents; /* It is JSON of several pieces and several documents. */
    bool in_array;      /* The last cut was at a comma of its one array. */
    struct csv csv;
};

/* ---- Following JSON's brackets ---- */

struct nesting {
    size_t depth;
    bool quoted, escaped, in_array, has_begun;
};

enum mark {
    MARK_NONE,
    MARK_NEXT_ELEMENT, /* Of the outermost array. */
    MARK_NEXT_DOCUMENT,
};

static enum mark step(struct nesting *n, char c)
{
    if (n->quoted || c == '"') {
        n->quoted ^= c == '"' && !n->escaped;
        n->escaped = c == '\\' && !n->escaped;
    } else if ((c == '[' || c == '{') && n->depth++ == 0) {
        bool is_next = n->has_begun;
        n->in_array = c == '[';
        n->has_begun = true;
        return is_next ? MARK_NEXT_DOCUMENT : MARK_NONE;
    } else if ((c == ']' || c == '}') && n->depth > 0) {
        n->depth--;
    }
    return c == ',' && !n->quoted && n->depth == 1 && n->in_array ? MARK_NEXT_ELEMENT : MARK_NONE;
}

static gpud_status look_for_documents(struct piece_reader *reader, gpud_error *err)
{
    struct nesting nesting = {0};
    char block[64 * KIB] = {0};
    gpud_status status = GPUD_OK;
    for (size_t at = 0; status == GPUD_OK && at < reader->file->bytes; at += sizeof block) {
        size_t bytes = min_size(sizeof block, reader->file->bytes - at);
        status = store_read(reader->file, at, block, bytes, err);
        for (size_t i = 0; i < bytes; i++)
            reader->has_documents |= step(&nesting, block[i]) == MARK_NEXT_DOCUMENT;
        if (reader->has_documents)
            break;
    }
    return status;
}

/* ---- Cutting ---- */

/* Each of these gives the length of a piece, or 0 if the block is too short to hold one. */

/* Blank lines and comments go with the row below them. A quoted cell may have several lines. */
static size_t cut_csv(const char *block, size_t bytes)
{
    size_t cut = 0, lines = 0;
    char first = '\0';                    /* Of the line, after its spaces. */
    bool quoted = false, may_open = true; /* A quote opens only at the start of a cell. */
    for (size_t i = 0; i + 1 < bytes; i++) {
        char c = block[i];
        bool is_quote = c == '"' && first != '#' && (quoted || may_open);
        quoted ^= is_quote;
        may_open = is_quote || strchr(",;|\t\r\n", c) || (may_open && c == ' ');
        bool ends = !quoted && (c == '\n' || (c == '\r' && block[i + 1] != '\n'));
        if (ends && first && first != '#' && ++lines >= LEAST_CSV_LINES)
            cut = i + 1;
        if (!first && !isspace((unsigned char)c))
            first = c;
        if (ends)
            first = '\0';
    }
    return cut;
}

/* A piece of an array begins with the comma at which the one before it ended. */
static size_t cut_json(struct piece_reader *reader, const char *block, size_t bytes)
{
    struct nesting nesting = {.depth = reader->in_array, .in_array = reader->in_array};
    size_t cut = 0;
    for (size_t i = 0; i < bytes; i++) {
        enum mark mark = step(&nesting, block[i]);
        if (mark == (reader->has_documents ? MARK_NEXT_DOCUMENT : MARK_NEXT_ELEMENT))
            cut = i;
    }
    reader->in_array |= cut > 0 && !reader->has_documents;
    return cut;
}

static enum text_format guess_format(const char *text)
{
    text += strspn(text, " \t\r\n\ufeff\u200b\u00a0");
    return *text == '[' || *text == '{' ? TEXT_JSON : TEXT_CSV;
}

/* `*block` is to be freed, even after a failure, and has room for one more byte. */
static gpud_status next_piece(struct piece_reader *reader, char **block, size_t *bytes,
                              gpud_error *err)
{
    size_t left = reader->file->bytes - reader->offset;
    for (size_t tried = PIECE_BYTES;; tried *= 2) {
        *bytes = min_size(tried, left);
        free(*block);
        if (!(*block = calloc(*bytes + 1, 1)))
            return error_no_memory(err);
        gpud_status status = store_read(reader->file, reader->offset, *block, *bytes, err);
        if (status != GPUD_OK || *bytes == left)
            return status;
        if (reader->format == TEXT_BY_CONTENT)
            reader->format = guess_format(*block);
        if (reader->format == TEXT_JSON && reader->offset == 0 && tried == PIECE_BYTES &&
            (status = look_for_documents(reader, err)) != GPUD_OK)
            return status;
        *bytes =
            reader->format == TEXT_CSV ? cut_csv(*block, *bytes) : cut_json(reader, *block, *bytes);
        if (*bytes > 0)
            return GPUD_OK;
    }
}

/* ---- Reading ---- */

static gpud_status parse(struct piece_reader *reader, char *text, struct tensors *piece,
                         gpud_error *err)
{
    size_t first_line = reader->line;
    for (const char *end = text; (end = strchr(end, '\n')); end++)
        reader->line++;
    if (reader->format == TEXT_BY_CONTENT)
        reader->format = guess_format(text);
    if (reader->format == TEXT_CSV ? !csv_keeps_text(reader->csv.options)
                                   : !reader->csv.options->string_model)
        encoding_replace_typography(text);
    if (first_line == 1 && !text[strspn(text, " \t\n")])
        return error_set(err, GPUD_INVALID, "it is empty");
    if (reader->format == TEXT_CSV)
        return csv_parse(&reader->csv, text, first_line, piece, err);
    return json_parse_tensors(text, first_line, reader->has_documents, reader->csv.options, piece,
                              err);
}

static gpud_status read_piece(struct piece_reader *reader, struct spools *list, gpud_error *err)
{
    char *block = NULL, *text = NULL;
    size_t bytes = 0;
    struct tensors piece = {0};
    bool continues_array = reader->in_array;
    gpud_status status = next_piece(reader, &block, &bytes, err);
    reader->offset += bytes;
    if (status == GPUD_OK && continues_array)
        block[0] = '[';
    if (status == GPUD_OK && reader->in_array && reader->offset < reader->file->bytes)
        block[bytes++] = ']';
    if (status == GPUD_OK)
        status = encoding_to_plain_text(block, bytes, &text, err);
    if (status == GPUD_OK)
        status = parse(reader, text, &piece, err);
    if (status == GPUD_OK && piece.count == 0)
        status = error_set(err, GPUD_INVALID, "it holds no tensors");
    if (status == GPUD_OK)
        status = spools_extend(list, piece.items, piece.count, err);
    tensors_free(&piece);
    free(text);
    free(block);
    return status;
}

gpud_status pieces_read(const struct store *text, enum text_format format,
                        const struct table_options *options, struct spooled_file *file,
                        gpud_error *err)
{
    struct spools *list = &file->spools;
    struct piece_reader reader = {text, .line = 1, .format = format,
                                  .csv = {options, &list->memory, &file->table}};
    gpud_status status;
    do {
        int64_t rows = list->count > 0 ? list->items->shape.dims[0] : 0;
        status = read_piece(&reader, list, err);
        /* Positions in JSON count from the start of the piece. */
        if (status != GPUD_OK && rows > 0 && reader.format == TEXT_JSON)
            error_prefix(err, "after the first %lld rows", (long long)rows);
    } while (status == GPUD_OK && reader.offset < text->bytes);
    if (status == GPUD_OK && reader.format == TEXT_CSV)
        status = csv_finish(&reader.csv, err);
    file->is_table = reader.format == TEXT_CSV;
    return status;
}
