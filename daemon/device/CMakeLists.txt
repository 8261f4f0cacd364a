add_library(gpud_device STATIC
  blocks.c device.c lanes.c model.c peer.c pinned.c pool.c request.c runner.c scheduler.c
  slot_request.c streams.c watch.c workers.c)
target_sources(gpud_device PRIVATE copy.c line.c resident.c tensors.c)
target_link_libraries(gpud_device PUBLIC gpud_compiler gpud_proto)
