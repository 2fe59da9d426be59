// Plays XLA's part with jaxlib's own header, and checks `xla.h` against that.
#include <string.h>

#include "xla.h"
#include "xla/ffi/api/c_api.h"

#define SAME(ours, field, theirs, their_field)                                        \
  static_assert(offsetof(ours, field) == offsetof(XLA_FFI_##theirs, their_field) &&   \
                sizeof(ours{}.field) == sizeof(XLA_FFI_##theirs{}.their_field), #field)
SAME(xla_version, major, Api_Version, major_version);
SAME(xla_version, minor, Api_Version, minor_version);
SAME(xla_metadata, version, Metadata, api_version);
SAME(xla_metadata, traits, Metadata, traits);
SAME(xla_extension, type, Metadata_Extension, extension_base.type);
SAME(xla_extension, metadata, Metadata_Extension, metadata);
SAME(xla_error_request, message, Error_Create_Args, message);
SAME(xla_error_request, code, Error_Create_Args, errc);
SAME(xla_stream_request, context, Stream_Get_Args, ctx);
SAME(xla_stream_request, stream, Stream_Get_Args, stream);
SAME(xla_device_request, context, DeviceOrdinal_Get_Args, ctx);
SAME(xla_device_request, device, DeviceOrdinal_Get_Args, device_ordinal);
SAME(xla_buffer, dtype, Buffer, dtype);
SAME(xla_buffer, data, Buffer, data);
SAME(xla_buffer, rank, Buffer, rank);
SAME(xla_buffer, shape, Buffer, dims);
SAME(xla_string, start, ByteSpan, ptr);
SAME(xla_string, length, ByteSpan, len);
SAME(xla_api, version, Api, api_version);
SAME(xla_api, new_error, Api, XLA_FFI_Error_Create);
SAME(xla_api, find_stream, Api, XLA_FFI_Stream_Get);
SAME(xla_api, find_device, Api, XLA_FFI_DeviceOrdinal_Get);
SAME(xla_frame, extension, CallFrame, extension_start);
SAME(xla_frame, api, CallFrame, api);
SAME(xla_frame, context, CallFrame, ctx);
SAME(xla_frame, stage, CallFrame, stage);
SAME(xla_frame, operands.count, CallFrame, args.size);
SAME(xla_frame, operands.buffers, CallFrame, args.args);
SAME(xla_frame, results.count, CallFrame, rets.size);
SAME(xla_frame, results.buffers, CallFrame, rets.rets);
SAME(xla_frame, attributes.count, CallFrame, attrs.size);
SAME(xla_frame, attributes.types, CallFrame, attrs.types);
SAME(xla_frame, attributes.values, CallFrame, attrs.attrs);
static_assert(XLA_MAJOR == XLA_FFI_API_MAJOR && XLA_OLDEST_MINOR <= XLA_FFI_API_MINOR);
static_assert(XLA_METADATA == (int)XLA_FFI_Extension_Metadata && XLA_STRING == (int)XLA_FFI_AttrType_STRING);
static_assert(XLA_EXECUTE == (int)XLA_FFI_ExecutionStage_EXECUTE && XLA_UNKNOWN == (int)XLA_FFI_Error_Code_UNKNOWN);

struct Context {
  int device;
  void *stream;
};

// `buffers` holds the address, dtype, rank and shape of each. Returns the error's message, or NULL.
extern "C" const char *call(XLA_FFI_Handler *handler, const char *text, int64_t *buffers, int operands,
                            int results, int device, void *stream) {
  static char message[4096];
  XLA_FFI_Api api{};
  api.XLA_FFI_Error_Create = [](auto *args) { return (XLA_FFI_Error *)strcpy(message, args->message); };
  api.XLA_FFI_Stream_Get = [](auto *args) { return args->stream = ((Context *)args->ctx)->stream, (XLA_FFI_Error *)0; };
  api.XLA_FFI_DeviceOrdinal_Get = [](auto *args) { return args->device_ordinal = ((Context *)args->ctx)->device, (XLA_FFI_Error *)0; };

  XLA_FFI_Buffer described[16] = {};
  void *pointers[16];
  for (int at = 0; at < operands + results; at++, buffers += 3 + buffers[2]) {
    described[at].data = (void *)buffers[0], described[at].dtype = (XLA_FFI_DataType)buffers[1];
    described[at].rank = buffers[2], described[at].dims = buffers + 3;
    pointers[at] = described + at;
  }
  XLA_FFI_ByteSpan span{text, strlen(text)};
  XLA_FFI_AttrType type = XLA_FFI_AttrType_STRING;
  void *value = &span;
  Context context{device, stream};
  XLA_FFI_CallFrame frame{};
  frame.api = &api, frame.ctx = (XLA_FFI_ExecutionContext *)&context, frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args.size = operands, frame.args.args = pointers;
  frame.rets.size = results, frame.rets.rets = pointers + operands;
  frame.attrs.size = 1, frame.attrs.types = &type, frame.attrs.attrs = &value;
  return (const char *)handler(&frame);
}
