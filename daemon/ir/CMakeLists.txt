# Types and shapes stand alone, because the client library uses them too.
add_library(gpud_types STATIC dtype.c shape.c)
target_link_libraries(gpud_types PUBLIC gpud_base)

add_library(gpud_ir STATIC
  along_axis.c graph.c maps.c movement.c ops.c plan.c plan_digest.c products.c signature.c
  sources.c step.c)
target_link_libraries(gpud_ir PUBLIC gpud_types)
