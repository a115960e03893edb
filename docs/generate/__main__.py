from docs.generate import gallery

for name in gallery.SECTIONS:
    gallery.image_of(name).write_text(gallery.as_svg(gallery.picture(name)))
