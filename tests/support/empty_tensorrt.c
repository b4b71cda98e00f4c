/* Enough of libnvinfer for TensorRT's real Python bindings to import and register a plugin. */
static int succeed(void) { return 1; }

void* getPluginRegistry(void) {
  static int (*methods[64])(void);
  static void* registry[4] = {methods};
  for (int i = 0; i < 64; ++i) methods[i] = succeed;
  return registry;
}

#define ABSENT(name) \
  long name(void) { return 0; }

ABSENT(createInferBuilder_INTERNAL)
ABSENT(createInferRefitter_INTERNAL)
ABSENT(createInferRuntime_INTERNAL)
ABSENT(createNvOnnxParserRefitter_INTERNAL)
ABSENT(createNvOnnxParser_INTERNAL)
ABSENT(getBuilderPluginRegistry)
ABSENT(getNvOnnxParserVersion)
ABSENT(initLibNvInferPlugins)
