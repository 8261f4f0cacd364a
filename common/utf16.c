#include "common/utf16.h"

#include <iconv.h>
#include <string.h>

bool utf16_has_mark(const char *bytes, size_t size)
{
    return size >= UTF16_MARK_BYTES && (memcmp(bytes, "\xff\xfe", UTF16_MARK_BYTES) == 0 ||
                                        memcmp(bytes, "\xfe\xff", UTF16_MARK_BYTES) == 0);
}

gpud_status utf16_convert(const char *mark, char *in, size_t *in_bytes, char *out,
                          size_t *out_bytes, gpud_error *err)
{
    iconv_t converter = iconv_open("UTF-8", *mark == '\xff' ? "UTF-16LE" : "UTF-16BE");
    if (converter == (iconv_t)-1)
        return error_set(err, GPUD_UNSUPPORTED, "this system cannot read UTF-16; save it as UTF-8");
    char *end = out;
    size_t left = *in_bytes, room = UTF8_ROOM(left);
    iconv(converter, &in, &left, &end, &room);
    iconv_close(converter);
    *in_bytes -= left;
    *out_bytes = (size_t)(end - out);
    return GPUD_OK;
}
