add_library(gpud_compiler STATIC
  attention.c batch.c compiler.c epilogue.c fold.c fuse.c indexing.c kernels.c layout.c passes.c patches.c
  place.c precision.c range.c rewrite.c siblings.c steps.c)
target_link_libraries(gpud_compiler PUBLIC gpud_ir gpud_cpu)
