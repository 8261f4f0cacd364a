pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET GLOBAL libmicrohttpd)

add_library(gpud_http STATIC
  arrays.c decode.c encode.c exchange.c http.c infer.c routes.c scraper.c)
target_link_libraries(gpud_http PUBLIC gpud_oip gpud_monitoring PRIVATE PkgConfig::MICROHTTPD)
