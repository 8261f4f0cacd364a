add_library(engine_samples STATIC recipes.c rewrite_recipes.c runner.c sample.c)
target_link_libraries(engine_samples PUBLIC gpud_compiler gpud_backend PkgConfig::CMOCKA)
target_compile_options(engine_samples PRIVATE -Wno-unused-parameter)

gpud_unit_test(backends LIBRARIES engine_samples)
gpud_unit_test(compiler LIBRARIES engine_samples)
gpud_unit_test(known_faults LIBRARIES gpud_cuda_reuse)
gpud_unit_test(loops LIBRARIES engine_samples)
gpud_unit_test(placement LIBRARIES engine_samples)
gpud_unit_test(reuse LIBRARIES gpud_cuda_reuse)

# Sanitizers would only watch NVRTC here.
if(TARGET gpud_cubin AND NOT GPUD_SANITIZE)
  gpud_unit_test(kernels LIBRARIES engine_samples gpud_cubin gpud_cuda_source)
endif()
