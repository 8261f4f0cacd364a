pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson)

add_library(gpud_models STATIC
  changes.c directory.c disk.c entries.c record.c registry.c store.c unloaded.c update.c
  update_clients.c update_files.c update_restore.c warm_up.c watcher.c
  triton/config.c triton/ensemble.c triton/model.c triton/sequences.c triton/text_fields.c
  triton/text_format.c triton/warm_up.c)
gpud_add_proto(gpud_models triton/model_config.proto)
target_link_libraries(gpud_models PUBLIC gpud_config gpud_device gpud_onnx PkgConfig::JANSSON)
