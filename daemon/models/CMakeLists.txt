pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson)

add_library(gpud_models STATIC
  changes.c directory.c entries.c record.c registry.c store.c update.c update_clients.c
  update_files.c warm_up.c watcher.c)
target_link_libraries(gpud_models PUBLIC gpud_config gpud_device gpud_onnx PkgConfig::JANSSON)
