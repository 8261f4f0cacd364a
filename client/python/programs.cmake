# What the whole wheel has beyond the client. gpud/programs.py starts these.

set(programs gpud gpud-cli gpud-inspect)
set_target_properties(gpud-cli PROPERTIES INSTALL_RPATH $ORIGIN/..)
install(TARGETS ${programs} DESTINATION gpud/bin COMPONENT python)
add_custom_target(gpud_wheel)
add_dependencies(gpud_wheel gpud_python ${programs})

# NVIDIA's wheels come first, through LD_LIBRARY_PATH, and then the toolkit of the build.
if(TARGET gpud_cuda)
  set_target_properties(gpud_cuda gpud-nvrtc PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS gpud_cuda gpud-nvrtc DESTINATION gpud/lib/gpud COMPONENT python)
  add_dependencies(gpud_wheel gpud_cuda)
endif()
