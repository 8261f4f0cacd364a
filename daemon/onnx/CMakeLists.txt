file(GLOB families CONFIGURE_DEPENDS ops/*.c)
add_library(gpud_onnx STATIC
  agreement.c computed.c container.c decoder.c einsum.c formula.c graph.c infinities.c
  initializers.c interval.c masked_updates.c narrow.c node.c numbering.c onnx.c operators.c
  quantized.c read_attribute.c read_graph.c read_narrow.c read_ports.c read_tensor.c reader.c
  remedies.c row_blocks.c strings.c ${families})
target_link_libraries(gpud_onnx PUBLIC gpud_compiler gpud_onnx_schema)
