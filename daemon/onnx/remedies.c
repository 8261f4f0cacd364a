#include "onnx/remedies.h"

#include <string.h>

#include "onnx/node.h"

/* The first row that has the operator, or whose phrase is in the refusal, applies. */
static const struct {
    const char *operators, *phrase, *remedy;
} remedies[] = {
    {NULL, "com.microsoft.nchwc",
     "these are made for one processor; have ONNX Runtime save the file at ORT_ENABLE_EXTENDED, or "
     "use the original"},
    {"RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer Tokenizer",
     "ai.onnx.contrib", "process the text in the caller, and export the model from the numbers on"},
    {"ImageDecoder", NULL,
     "decode the image in the caller, and export the model from the pixels on"},
    {"ATen PythonOp", "org.pytorch",
     "export with torch.onnx.export(..., dynamo=True), which has standard operators for more of "
     "PyTorch"},
    {NULL, "training", "export the model in inference mode"},
    {NULL, "of com.microsoft", "use the file as it was before ONNX Runtime optimized it"},
    {NULL, "opset ", "convert it with onnx.version_converter, or export it with another opset"},
    {NULL, "the type string",
     "strings may only be moved, compared and looked up; do the rest in the caller"},
    {NULL, "the type complex", "keep the real and the imaginary parts on a last axis of size 2"},
    {NULL, "the type ",
     "cast or dequantize it to a type of 16 bits or more first, or export the model with one"},
    {NULL, "a sequence", "give each tensor an input or an output of its own, or stack them"},
    {NULL, "a map", "give each key an input or an output of its own"},
    {NULL, "an optional value", "export the model with the value always there, or without it"},
    {NULL, "sparse", "store the tensor densely"},
    {NULL, "the operator",
     "define it as a function in the file, or cut the graph around it with "
     "onnx.utils.extract_model"},
};

const char *remedy_for(const char *op, const char *what)
{
    for (size_t i = 0; i < ARRAY_LEN(remedies); i++) {
        if ((op && word_position(remedies[i].operators, op) >= 0) ||
            (remedies[i].phrase && strstr(what, remedies[i].phrase)))
            return remedies[i].remedy;
    }
    return "export the model without that option";
}
