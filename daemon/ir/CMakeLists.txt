add_library(gpud_ir STATIC
  along_axis.c checks.c counts.c graph.c lifetimes.c loops.c maps.c movement.c ops.c plan.c
  plan_digest.c print.c products.c sources.c step.c traffic.c verify.c)
target_link_libraries(gpud_ir PUBLIC gpud_common)
