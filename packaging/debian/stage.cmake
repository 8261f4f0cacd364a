# Run by CPack on the staged files: adds what only a Debian package has.
set(root ${CPACK_TEMPORARY_DIRECTORY})
file(COPY ${root}/usr/share/gpud/configs/gpud.ini DESTINATION ${root}/etc/gpud
  FILE_PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
file(GLOB pages ${root}/usr/share/man/*/*)
execute_process(COMMAND gzip -9n ${pages} COMMAND_ERROR_IS_FATAL ANY)

# CPack's own search would take in the CUDA module, and the package must install without CUDA.
file(GLOB programs ${root}/usr/bin/*)
file(GLOB_RECURSE library ${root}/usr/libgpud.so.${CPACK_PACKAGE_VERSION})
cmake_path(GET library PARENT_PATH library_folder)
file(WRITE ${root}/debian/control "")
file(MAKE_DIRECTORY ${root}/DEBIAN)
execute_process(
  COMMAND dpkg-shlibdeps -O --ignore-missing-info -xgpud -l${library_folder} ${programs} ${library}
  WORKING_DIRECTORY ${root} OUTPUT_VARIABLE libraries OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE ${root}/debian ${root}/DEBIAN)
string(REPLACE "shlibs:Depends=" "" libraries "${libraries}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS "${libraries}, systemd | systemd-sysusers")
