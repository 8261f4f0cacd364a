include(GNUInstallDirs)

# The source is installed, because a compiled module serves only one release of one compiler.
install(FILES gpud_c.f90 gpud.f90 DESTINATION ${CMAKE_INSTALL_DATADIR}/gpud/fortran)
