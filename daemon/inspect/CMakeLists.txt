# gpud-cli starts this program to inspect a file, and lends it its readers and printers.
add_executable(gpud-inspect evaluate.c main.c plan.c print.c)
target_link_libraries(gpud-inspect PRIVATE gpud_cli_common gpud_onnx gpud_compiler gpud_cpu
  gpud_cuda_source)
