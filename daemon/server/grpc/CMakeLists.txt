pkg_check_modules(NGHTTP2 REQUIRED IMPORTED_TARGET GLOBAL libnghttp2)

add_library(gpud_grpc STATIC grpc.c infer.c message.c methods.c replies.c session.c stream.c)
gpud_add_proto(gpud_grpc oip.proto)
target_link_libraries(gpud_grpc PUBLIC gpud_oip PRIVATE PkgConfig::NGHTTP2)
