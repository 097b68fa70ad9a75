// A Video4Linux driver for LD_PRELOAD, so that FFmpeg's own v4l2 input runs with no camera.
//
// The device /dev/videoN is the file $FAKE_V4L2/videoN. Its first line is "FOURCC WIDTH HEIGHT",
// or the number of an error to open it with. The rest is the one frame that it sends.
// Deleting the file unplugs the camera.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { BUFFERS = 8, BUFFER_BYTES = 8 << 20 };

static int device = -1, queued[BUFFERS], rate;
static unsigned width, height;
static char path[4096], fourcc[8], frame[BUFFER_BYTES];
static size_t frame_bytes;
static long long due;

static int fail(int code) { return errno = code, -1; }

static int open_device(const char *name) {
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_V4L2"), name);
    FILE *file = fopen(path, "rb");
    if (!file) return -1;
    if (device >= 0) return fclose(file), fail(EBUSY);
    int fields = fscanf(file, "%4s %u %u", fourcc, &width, &height);
    fgetc(file);
    frame_bytes = fread(frame, 1, sizeof frame, file);
    fclose(file);
    if (fields < 3) return fail(atoi(fourcc));
    device = memfd_create("buffers", 0), rate = 30, due = 0;
    return ftruncate(device, (off_t)BUFFERS * BUFFER_BYTES) ? -1 : device;
}

#define OPEN(symbol)                                                               \
    int symbol(const char *name, int flags, ...) {                                 \
        va_list more;                                                              \
        va_start(more, flags);                                                     \
        int mode = va_arg(more, int);                                              \
        va_end(more);                                                              \
        if (!strncmp(name, "/dev/video", 10)) return open_device(name + 5);        \
        int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, #symbol);           \
        return real(name, flags, mode);                                            \
    }
OPEN(open)
OPEN(open64)

int close(int descriptor) {
    // A real camera takes a while to stop.
    if (descriptor == device) usleep(due ? 50000 : 0), device = -1;
    return ((int (*)(int))dlsym(RTLD_NEXT, "close"))(descriptor);
}

static int dequeue(struct v4l2_buffer *buffer) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    long long now = clock.tv_sec * 1000000LL + clock.tv_nsec / 1000;
    if (access(path, F_OK)) return fail(ENODEV);
    for (int index = 0; now >= due && index < BUFFERS; index++) {
        if (!queued[index]) continue;
        queued[index] = 0, due = (due ? due : now) + 1000000 / rate;
        buffer->index = index, buffer->bytesused = frame_bytes;
        buffer->timestamp = (struct timeval){due / 1000000, due % 1000000};
        return pwrite(device, frame, frame_bytes, (off_t)index * BUFFER_BYTES) < 0 ? -1 : 0;
    }
    return fail(EAGAIN);
}

int ioctl(int descriptor, unsigned long request, void *argument) {
    if (descriptor != device || device < 0) {
        int (*real)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
        return real(descriptor, request, argument);
    }
    struct v4l2_buffer *buffer = argument;
    struct v4l2_pix_format *format = &((struct v4l2_format *)argument)->fmt.pix;
    struct v4l2_captureparm *capture = &((struct v4l2_streamparm *)argument)->parm.capture;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        ((struct v4l2_capability *)argument)->capabilities =
            V4L2_CAP_STREAMING | (strcmp(fourcc, "META") ? V4L2_CAP_VIDEO_CAPTURE : 0);
        return 0;
    case VIDIOC_G_FMT:
    case VIDIOC_S_FMT:
        format->width = width, format->height = height, format->field = V4L2_FIELD_NONE;
        memcpy(&format->pixelformat, fourcc, 4);
        return 0;
    case VIDIOC_S_PARM:
        rate = capture->timeperframe.denominator / capture->timeperframe.numerator;
        return 0;
    case VIDIOC_G_PARM:
        capture->capability = V4L2_CAP_TIMEPERFRAME;
        capture->timeperframe = (struct v4l2_fract){1, rate};
        return 0;
    case VIDIOC_REQBUFS:
        ((struct v4l2_requestbuffers *)argument)->count = BUFFERS;
        return 0;
    case VIDIOC_QUERYBUF:
        buffer->length = BUFFER_BYTES, buffer->m.offset = buffer->index * BUFFER_BYTES;
        return 0;
    case VIDIOC_QBUF:
        queued[buffer->index] = 1;
        return 0;
    case VIDIOC_DQBUF:
        return dequeue(buffer);
    case VIDIOC_G_INPUT:
        *(int *)argument = 0;
        return 0;
    case VIDIOC_S_INPUT:
    case VIDIOC_ENUMINPUT:
    case VIDIOC_STREAMON:
    case VIDIOC_STREAMOFF:
        return 0;
    }
    return fail(ENOTTY);
}
