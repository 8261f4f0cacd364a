# What `cmake --install` puts where, and the Debian package. An installed tree may be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set_target_properties(gpud_library PROPERTIES EXPORT_NAME gpud)
install(TARGETS gpud_library EXPORT gpud INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ../include/gpud TYPE INCLUDE)

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/gpud)
install(EXPORT gpud NAMESPACE gpud:: FILE gpud-config.cmake DESTINATION ${cmake_folder})
write_basic_package_version_file(gpud-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/gpud-config-version.cmake DESTINATION ${cmake_folder})

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
configure_file(gpud.pc.in gpud.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/gpud.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# `source` is a page that takes in what `program` says of itself.
function(install_man_page source program)
  install(CODE "
    set(SOURCE [[${CMAKE_CURRENT_SOURCE_DIR}/man/${source}]])
    set(PROGRAM [[$<TARGET_FILE:${program}>]])
    set(PAGE [[${CMAKE_CURRENT_BINARY_DIR}/man/${source}]])
    set(VERSION ${PROJECT_VERSION})
    include([[${CMAKE_CURRENT_SOURCE_DIR}/man/fill.cmake]])")
  string(REGEX MATCH "[0-9]$" section ${source})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/man/${source}
    DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
endfunction()

set(completions ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
if(GPUD_CLI)
  set_target_properties(gpud-cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS gpud-cli)
  install_man_page(gpud-cli.1 gpud-cli)
  install(FILES gpud.bash DESTINATION ${completions} RENAME gpud-cli)
endif()
if(TARGET gpud-inspect)
  install(TARGETS gpud-inspect)
endif()
if(TARGET gpud_cuda)
  set_target_properties(gpud_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS gpud_cuda DESTINATION ${CMAKE_INSTALL_BINDIR}/../lib/gpud)
endif()

if(NOT GPUD_DAEMON)
  return()
endif()
install(TARGETS gpud)
install_man_page(gpud.1 gpud)
install_man_page(gpud.ini.5 gpud)
install(FILES gpud.bash DESTINATION ${completions} RENAME gpud)
install(DIRECTORY ../systemd/ DESTINATION lib/systemd/system
  FILES_MATCHING PATTERN *.service PATTERN *.socket)
install(FILES ../systemd/gpud.sysusers DESTINATION lib/sysusers.d RENAME gpud.conf)
install(DIRECTORY ../configs DESTINATION ${CMAKE_INSTALL_DATADIR}/gpud)
install(DIRECTORY ../client/examples/digits DESTINATION ${CMAKE_INSTALL_DATADIR}/gpud)
install(FILES ../client/examples/first.c DESTINATION ${CMAKE_INSTALL_DATADIR}/gpud)
install(DIRECTORY ../docs/ TYPE DOC)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The gpud project" CACHE STRING "The Debian package's maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "daemon that shares one GPU among callers of ONNX models")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "\
gpud runs the calls of any number of threads and processes in batches.
This package has the daemon, gpud-cli, the C library and its header.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA conffiles postinst postrm prerm)
list(TRANSFORM CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/debian/)
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_SOURCE_DIR}/debian/stage.cmake)
set(CPACK_VERBATIM_VARIABLES ON)
include(CPack)
