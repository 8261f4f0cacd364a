#include "common/size.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Returns 0 for anything but the likes of G, Gi, GiB (powers of 1024) and GB (of 1000). */
static double unit_bytes(const char *unit)
{
    static const char prefixes[] = "KMGT";
    if (!unit[0] || strcasecmp(unit, "B") == 0)
        return 1;
    const char *prefix = strchr(prefixes, toupper((unsigned char)unit[0]));
    bool decimal = strcasecmp(unit + 1, "B") == 0;
    bool binary = !unit[1] || strcasecmp(unit + 1, "i") == 0 || strcasecmp(unit + 1, "iB") == 0;
    if (!prefix || (!decimal && !binary))
        return 0;

    double bytes = 1;
    for (const char *p = prefixes; p <= prefix; p++)
        bytes *= decimal ? 1000 : 1024;
    return bytes;
}

gpud_status size_parse(const char *text, size_t *out, gpud_error *err)
{
    char *end = NULL;
    double number = strtod(text, &end);
    double unit = unit_bytes(end + strspn(end, " "));
    if (end == text || end != text + strspn(text, "0123456789.") || unit == 0)
        return error_set(err, GPUD_INVALID, "'%s' is not a size, such as 512M or 1.5G", text);

    double bytes = number * unit;
    if (bytes < (double)MIB)
        return error_set(err, GPUD_INVALID, "'%s' is less than 1 MiB%s", text,
                         *end ? "" : "; add a unit, as in 512M or 8G");
    if (bytes >= (double)(SIZE_MAX / 2))
        return error_set(err, GPUD_INVALID, "'%s' is too large", text);
    *out = (size_t)bytes;
    return GPUD_OK;
}
