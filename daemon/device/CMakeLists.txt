add_library(gpud_device STATIC
  blocks.c copy.c device.c handles.c lanes.c line.c model.c model_start.c peer.c peer_regions.c
  pinned.c pool.c request.c request_life.c resident.c runner.c scheduler.c slot_request.c streams.c
  tensors.c watch.c workers.c)
target_link_libraries(gpud_device PUBLIC gpud_compiler gpud_proto)
