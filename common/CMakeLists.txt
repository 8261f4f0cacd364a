add_library(gpud_common STATIC
  cgroup.c choices.c digest.c dtype.c error.c flags.c log.c log_queue.c name_table.c onnx_files.c
  pages.c region.c shape.c signature.c size.c string_codes.c suggest.c text.c thread.c
  uncached_copy.c utf16.c)
target_link_libraries(gpud_common PUBLIC gpud_options)
target_link_options(gpud_common INTERFACE LINKER:--export-dynamic-symbol=log_queue_put)
